/*
 * Headrace for C and C++. docs/python.md shows how to build and link it, and
 * docs/engine.md explains the objects, which are those of the Go package.
 *
 * Objects are named by handles, which are never reused. A closed one gives
 * HEADRACE_CLOSED. Every function may be called from any thread, but none in
 * the child of a fork: the Go runtime does not survive it.
 *
 * A function that would block starts an operation instead, and stores its handle
 * in *op. Take the outcome with headrace_wait, and then close the operation.
 * Arguments are copied, except for memory that is said to be borrowed.
 */
#ifndef HEADRACE_H
#define HEADRACE_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef uint64_t headrace_handle; /* 0 names nothing */

/* Errors */

enum {
	HEADRACE_FAILED = 1, /* none of the kinds below */
	HEADRACE_INVALID,    /* a wrong argument */
	HEADRACE_CANCELLED,
	HEADRACE_CLOSED,
	HEADRACE_TIMEOUT,
	HEADRACE_PEER_LOST,
	HEADRACE_UNREACHABLE,
	HEADRACE_KEY_MISMATCH,
	HEADRACE_NO_PATH, /* a required transport does not work */
	HEADRACE_EXPORT_CLOSED,
	HEADRACE_CHANGED, /* an export or a source changed under the call */
	HEADRACE_RIGHTS,
	HEADRACE_RANGE,
	HEADRACE_STORAGE,
	HEADRACE_NOT_FOUND,
	HEADRACE_VERSION /* the source lacks the version that was required */
};

/* A function returns NULL, or an error that the caller frees. */
typedef struct {
	int32_t code;
	const char *message;
} headrace_error;

/* Frees an error, or text that the library has returned. */
void headrace_free(void *pointer);

/* Any object */

/*
 * Closes an object and all that it owns. An operation is cancelled. Once this
 * has returned, nothing writes the memory concerned. Closing twice is harmless.
 */
headrace_error *headrace_close(headrace_handle object);

/* Stores a JSON object in *json, which the caller frees. docs/python.md has the fields. */
headrace_error *headrace_describe(headrace_handle object, char **json);

/* Operations */

enum { HEADRACE_AUTO, HEADRACE_SHM, HEADRACE_RDMA, HEADRACE_TCP };

/* The pointers are valid until the operation is closed. */
typedef struct {
	bool done;
	bool encrypted, direct;
	bool wrote; /* headrace_load may have written, even if it has failed */
	int32_t transport;
	int64_t bytes;
	headrace_handle object; /* what the operation made; it is now the caller's */
	const char *text;
	const void *data; /* of length bytes */
} headrace_result;

/*
 * Waits for at most that long, or for ever if seconds is negative, and sets
 * result->done if the operation has ended. The error is then the operation's.
 */
headrace_error *headrace_wait(headrace_handle op, double seconds, headrace_result *result);

/* Ends an operation, and returns once it has ended. It may still have succeeded. */
void headrace_cancel(headrace_handle op);

/* Closes an operation, and stores what it had done in *result, unless that is NULL. The pointers are NULL. */
void headrace_finish(headrace_handle op, headrace_result *result);

/* Lets an operation run to its end unwatched, in place of closing it. */
void headrace_detach(headrace_handle op);

/* Engines and peers */

/*
 * settings is NULL, or a list of "name=value" that ends with NULL. The names are
 * the command's options: listen, advertise, transport, encrypt, timeout and
 * rdma-*. All but the first two default to their HEADRACE_* variables. "key" is
 * the cluster key, and "log=events" turns the log from standard error into events.
 */
headrace_error *headrace_engine_new(const char *const *settings, headrace_handle *engine);

/* result.object is a peer. An engine that is not up yet is tried for wait seconds. */
headrace_error *headrace_connect(headrace_handle engine, const char *address, double wait, headrace_handle *op);

/* result.object is a peer that has dialled an engine, or a stream that has reached a listener. */
headrace_error *headrace_accept(headrace_handle engine_or_listener, headrace_handle *op);

/* result.text is a JSON list of the transports, best first. */
headrace_error *headrace_paths(headrace_handle peer, headrace_handle *op);

/* Regions and exports */

enum { HEADRACE_GPU = 1, HEADRACE_READ_ONLY = 2 };

/* The caller's own memory. */
typedef struct {
	uint64_t address;
	int64_t size;
	uint64_t cookie; /* unless it is 0, an event with it ends the loan, where a function says so */
	uint64_t flags;
} headrace_memory;

/* device is a GPU's ordinal, or -1 for host memory. */
headrace_error *headrace_alloc(headrace_handle engine, int32_t device, int64_t size, headrace_handle *region);
/*
 * Host memory is borrowed until the region is closed. A peer may map GPU memory for
 * longer, so it is borrowed until its cookie's event, which comes even if this fails.
 */
headrace_error *headrace_register(headrace_handle engine, const headrace_memory *memory, headrace_handle *region);
/* The caller may close fd afterwards. */
headrace_error *headrace_register_file(headrace_handle engine, int fd, headrace_handle *region);

/* Keeps host memory from headrace_alloc mapped until *hold is closed too. */
headrace_error *headrace_hold(headrace_handle region, headrace_handle *hold);

/* Copy between a region and host memory. They return when the bytes are there. */
headrace_error *headrace_read_at(headrace_handle region, void *buffer, int64_t size, int64_t offset);
headrace_error *headrace_write_at(headrace_handle region, const void *buffer, int64_t size, int64_t offset);

/* Ends when the work now queued on a CUstream of the region's GPU has. */
headrace_error *headrace_wait_stream(headrace_handle region, uint64_t cuda_stream, headrace_handle *op);

enum { HEADRACE_READ = 1, HEADRACE_WRITE = 2 };

/* A length of 0 means to the region's end, and a lifetime of 0 seconds for ever. */
headrace_error *headrace_export(headrace_handle region, int64_t offset, int64_t length, uint32_t rights, double lifetime,
                                headrace_handle *exported);
headrace_error *headrace_export_update(headrace_handle exported, headrace_handle region, int64_t offset, int64_t length);

/* result.data is the next notification's message, and result.text its sender's id. */
headrace_error *headrace_notification(headrace_handle exported, headrace_handle *op);

/* Transfers */

/* result.object is a remote. */
headrace_error *headrace_attach(headrace_handle peer, const char *token, headrace_handle *op);

typedef struct {
	int64_t local, remote, length;
} headrace_span;

/* Zero is the default of each field. */
typedef struct {
	const headrace_span *spans;
	int64_t span_count;
	const void *notification; /* for a write */
	int64_t notification_size;
	uint64_t cuda_stream; /* whose queued work comes first, if after_stream is set */
	int32_t via;          /* a transport to require */
	bool after_stream;
	bool borrow_spans; /* until the operation ends, which saves a copy */
} headrace_batch;

headrace_error *headrace_read(headrace_handle remote, headrace_handle region, const headrace_batch *batch, headrace_handle *op);
headrace_error *headrace_write(headrace_handle remote, headrace_handle region, const headrace_batch *batch, headrace_handle *op);

/* Copies between two regions of one engine: local is in destination, and remote in source. */
headrace_error *headrace_copy(headrace_handle destination, headrace_handle source, const headrace_span *spans, int64_t span_count,
                              headrace_handle *op);

/* Streams */

headrace_error *headrace_stream_listen(headrace_handle engine, const char *name, headrace_handle *listener);
/* result.object is a stream. */
headrace_error *headrace_stream_open(headrace_handle peer, const char *name, headrace_handle *op);
/* The buffer is borrowed until the operation ends. A read of 0 bytes is the stream's end. */
headrace_error *headrace_stream_read(headrace_handle stream, void *buffer, int64_t size, headrace_handle *op);
headrace_error *headrace_stream_write(headrace_handle stream, const void *buffer, int64_t size, headrace_handle *op);
headrace_error *headrace_stream_close_write(headrace_handle stream);

/* Checkpoints: the tensors of any SOURCE */

/* A publisher's version. Each number counts only if it is not 0. */
typedef struct {
	int64_t at_least, exactly;
	double wait; /* seconds, for the source to come up and to have such a version */
} headrace_want;

/* Zero is the default of each field. Lists end with NULL. */
typedef struct {
	const char *const *settings; /* of the checkpoint's own engine */
	const char *const *include, *const *exclude;
	const char *expect;
	headrace_want want;
	double timeout; /* seconds without progress, in place of the engine's; one that is given keeps its own for transfers */
	int64_t rate;   /* the most bytes a second to fetch from a server, and again to relay */
	bool follow_links;
	bool direct; /* neither fetch from other readers of a server nor relay to them; HEADRACE_DIRECT says so too */
} headrace_open_options;

/*
 * result.object is a checkpoint, which no other object owns. If engine is 0 it has one of
 * its own. For a peer, unless it is direct or wants a version, that listens in order to relay:
 * at the setting "listen", or HEADRACE_LISTEN, or a free port. It does without one that is taken.
 * A publisher's updates wait, for a time, until it is released or closed.
 */
headrace_error *headrace_open(headrace_handle engine, const char *source, const headrace_open_options *options, headrace_handle *op);

/* result.text is JSON: {"metadata": {...}, "tensors": [{"name", "dtype", "shape"}, ...]}. */
headrace_error *headrace_list(headrace_handle checkpoint, headrace_handle *op);

typedef struct {
	int64_t index;          /* in the list of tensors */
	const int64_t *box;     /* a start in each dimension, and then a length in each; or NULL for the whole tensor */
	int64_t rank;           /* the number of dimensions, if there is a box */
	headrace_memory memory; /* borrowed until the operation ends */
} headrace_tensor_load;

/* Fills memory that must not overlap, and that no queued GPU work uses. result.text names the transport. */
headrace_error *headrace_load(headrace_handle checkpoint, const headrace_tensor_load *loads, int64_t count, headrace_handle *op);

/* Lets a publisher update, and keeps the connection. */
headrace_error *headrace_release(headrace_handle checkpoint);
/* Moves on to the source's current version, or to one that is wanted. */
headrace_error *headrace_refresh(headrace_handle checkpoint, const headrace_want *want, headrace_handle *op);

/* Publishers */

typedef struct {
	const char *name;
	const char *dtype; /* as safetensors spells it: "BF16" */
	const int64_t *shape;
	int64_t rank;
	headrace_memory memory; /* borrowed until its cookie's event, which comes even if the call fails */
	const int64_t *box;     /* the part of the tensor that is in memory, as for a load; or NULL for all */
} headrace_live_tensor;

/* One version. Its bytes must be complete, on a GPU too, and not change until the next update. */
typedef struct {
	const headrace_live_tensor *tensors;
	int64_t tensor_count;
	const char *const *metadata; /* key, value, ..., NULL; or NULL to keep the last */
	int64_t version;             /* or 0 to count up */
} headrace_offer;

/* One of several publishers that are one source. docs/sharding.md has the rules. */
typedef struct {
	int64_t rank, size;
	const char *leader; /* the address of rank 0 */
	double timeout;     /* seconds to wait for the others, here and in each commit; or 0 for 300 */
} headrace_ranks;

/*
 * Serves tensors where they lie. result.object is a publisher, which no other object owns. If
 * engine is 0 it has one of its own, with the settings. ranks is NULL for a lone publisher.
 * Unless check is 0, each reader waits for the answer to an event with that cookie.
 */
headrace_error *headrace_publish(headrace_handle engine, const char *const *settings, const headrace_offer *offer,
                                 const headrace_ranks *ranks, uint64_t check, headrace_handle *op);

/*
 * Makes new readers wait, and gives others wait seconds to finish; result.bytes is how many
 * it then cut off. It also goes on with an update that has begun. let_go ends the loans.
 */
headrace_error *headrace_begin_update(headrace_handle publisher, double wait, bool let_go, headrace_handle *op);

/*
 * Ends the update, unless it fails, once all ranks have; result.bytes is the version.
 * Memory that has not moved keeps its registration.
 */
headrace_error *headrace_commit(headrace_handle publisher, const headrace_offer *offer, headrace_handle *op);

/* Events: the library never calls back, so one thread of the caller's takes them. */

enum {
	HEADRACE_EVENT_LOG = 1,
	HEADRACE_EVENT_RELEASED, /* the memory with this cookie may be freed */
	HEADRACE_EVENT_CHECK     /* are this publisher's tensors still as they were? */
};

typedef struct {
	int32_t kind;
	int32_t level; /* of a log: -4 debug, 0 info, 4 warning, 8 error */
	uint64_t cookie;
	headrace_handle question; /* of a check */
	char *text;               /* of a log; the caller frees it */
} headrace_event;

/* Waits for an event. It returns false once events have been ended and none is left. */
bool headrace_next_event(headrace_event *event);
void headrace_end_events(void);

/* With NULL the reader goes ahead. Otherwise it fails with that text. */
void headrace_answer(headrace_handle question, const char *problem);

#ifdef __cplusplus
}
#endif

#endif
