/* What const.h is for headrace.h. */
#include "const.h"
#include "headrace_group.h"

typedef const int64_t const_int64;
typedef const headrace_place const_place;
typedef const headrace_buffer const_buffer;
typedef const headrace_access const_access;
