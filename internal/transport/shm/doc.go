// Package shm moves bytes between processes of one user on one host.
//
// Whoever owns the destination makes the copy, always. No process can write
// another's memory, so a peer that freezes in the middle of a copy and thaws
// much later can harm nothing. The source is reached in the cheapest way that
// works: a mapping of the engine's own memory, a descriptor for a file,
// process_vm_readv for a caller's memory, and a shared ring for the rest.
package shm
