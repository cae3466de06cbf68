/*
 * Groups of ranks, for C and C++. docs/groups.md has the rules of ordering and
 * failure, and headrace.h those of handles and operations.
 *
 * When an operation here fails, result.bytes is the rank to blame, or -1. The code
 * is HEADRACE_PEER_LOST if that rank has died or left, HEADRACE_TIMEOUT if it is
 * late, and HEADRACE_INVALID if the ranks disagree.
 */
#ifndef HEADRACE_GROUP_H
#define HEADRACE_GROUP_H

#include "headrace.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Membership */

typedef struct {
	int64_t rank, size;
	const char *address; /* HOST[:PORT] of rank 0 */
	const char *job;     /* or NULL */
} headrace_place;

/*
 * Starts this rank's engine, with the settings of headrace_engine_new, and talks to nobody
 * yet. If place is NULL it is the launcher's. A timeout of 0 seconds is the default. The
 * group owns the engine, which is for making regions. headrace_describe of the group gives
 * "rank", "size", "address", "job", "epoch" and "ranks", a list of their states.
 */
headrace_error *headrace_group_new(const headrace_place *place, double timeout, const char *const *settings, headrace_handle *group,
                                   headrace_handle *engine);

/* Leaves the current epoch, and publishes this rank for the next, with NULL at the same place. It waits for no other rank. */
headrace_error *headrace_group_prepare(headrace_handle group, const headrace_place *place);
/* The same, at the place that this rank has once those ranks are gone. */
headrace_error *headrace_group_prepare_without(headrace_handle group, const int64_t *ranks, int64_t count);
/* Ends once every rank has prepared. */
headrace_error *headrace_group_connect(headrace_handle group, headrace_handle *op);

/* Ends the epoch at every rank, with an error that names this one. */
headrace_error *headrace_group_fail(headrace_handle group, const char *reason);

/* Connects to a rank, so that its state has a transport. */
headrace_error *headrace_group_probe(headrace_handle group, int64_t rank, headrace_handle *op);

/* Collectives. Every rank calls the same ones in the same order, and cancelling one ends the epoch. */

/*
 * Host memory with no cookie is borrowed until the operation ends. All else needs a cookie, and
 * is borrowed until its event, which comes even if the call fails.
 */
typedef struct {
	headrace_memory memory;
	headrace_handle region; /* of the group's engine, in place of memory, unless it is 0 */
	const char *label;      /* the same at every rank; or NULL */
	uint64_t cuda_stream;   /* whose queued work comes first, if after_stream is set */
	bool after_stream;
} headrace_buffer;

headrace_error *headrace_group_barrier(headrace_handle group, headrace_handle *op);
headrace_error *headrace_group_broadcast(headrace_handle group, const headrace_buffer *buffers, int64_t count, int64_t root,
                                         headrace_handle *op);
/* The first buffer is the input. The rest are the output: one, or one for each rank. */
headrace_error *headrace_group_all_gather(headrace_handle group, const headrace_buffer *buffers, int64_t count, headrace_handle *op);
/* Takes this rank's turn in a collective that it cannot call, and gives the others the reason. */
headrace_error *headrace_group_decline(headrace_handle group, const char *reason, headrace_handle *op);

/* Symmetric regions */

/* result.object is a symmetric region. Closing it leaves the region open. */
headrace_error *headrace_group_share(headrace_handle group, const char *name, headrace_handle region, headrace_handle *op);

typedef struct {
	int64_t rank;
	headrace_buffer local;
	const headrace_span *spans;
	int64_t span_count;
	uint32_t signal; /* of a put, if has_signal is set */
	bool has_signal;
	bool background; /* a put's operation ends once it has started; memory then needs a cookie */
} headrace_access;

headrace_error *headrace_group_put(headrace_handle symmetric, const headrace_access *access, headrace_handle *op);
headrace_error *headrace_group_get(headrace_handle symmetric, const headrace_access *access, headrace_handle *op);
/* Takes one signal from that rank, or with -1 from any. result.bytes is its sender. */
headrace_error *headrace_group_wait_signal(headrace_handle symmetric, int64_t rank, uint32_t signal, headrace_handle *op);
/* Ends once all the puts that this rank has started are visible. */
headrace_error *headrace_group_flush(headrace_handle group, headrace_handle *op);

#ifdef __cplusplus
}
#endif

#endif
