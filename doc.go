// Package headrace moves bytes between the memory, GPUs and files of processes,
// over shared memory, CUDA IPC, RDMA or TCP, whichever is the fastest that works.
//
// An [Engine] is a process's endpoint. It registers memory or files as a
// [Region], and grants access to part of one with an [Export]. Another engine
// that holds the same cluster key connects as a [Peer], attaches to the export
// by its token, and reads or writes batches of spans through the [Remote]. The
// exporting application takes no part in a transfer. A [Stream] carries whatever
// else two peers have to say.
//
// Every type is safe for concurrent use. Every operation ends, and once a call
// has returned or a Close has, nothing writes the memory that it covered.
package headrace
