/* cgo cannot write const. With these names, the compiler checks each exported function against the header. */
#include "headrace.h"

typedef const char const_char;
typedef const char *const const_string;
typedef const void *const_pointer;
typedef const headrace_memory const_memory;
typedef const headrace_span const_span;
typedef const headrace_batch const_batch;
typedef const headrace_want const_want;
typedef const headrace_open_options const_open_options;
typedef const headrace_tensor_load const_load;
typedef const headrace_offer const_offer;
typedef const headrace_ranks const_ranks;
