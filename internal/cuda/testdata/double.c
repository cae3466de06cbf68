// A test double of libcuda, with two GPUs. It is compiled against the real cuda.h,
// so its names, signatures and constants are the driver's.
//
// It is as strict as a GPU: the host cannot read a device pointer, a call needs a
// current context, copies run later on another thread, and a process cannot open
// its own IPC handle. What the driver leaves undefined aborts here.
//
// HEADRACE_TEST_PEERMEM=works lets an RDMA adapter reach device pointers, and
// =broken lets it register them and find other bytes.
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

enum { DEVICES = 2, MAX_CONTEXTS = 8, COPY_DELAY_US = 100 };
#define CAPACITY ((size_t)16 << 30)

enum kind { ALLOCATED, POOLED, IMPORTED, PINNED };

struct block {
	CUdeviceptr address;
	char *bytes;
	size_t size;
	enum kind kind;
	int device, fd;
	int users; // queued copies
	struct block *next;
	unsigned long long id;
};

struct work {
	struct block *to_block, *from_block;
	char *to, *from; // with no from, it is a memset
	size_t size;
	unsigned char value;
	CUhostFn function;
	void *argument;
	struct work *next;
};

struct CUstream_st {
	struct work *first, **last;
	unsigned long queued, done;
	pthread_cond_t changed;
};

struct CUevent_st {
	CUstream stream;
	unsigned long after;
};

struct CUctx_st {
	int device;
	CUstream legacy;
};

struct shared {
	int pid, fd, device;
	size_t size;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block *blocks;
static struct CUctx_st contexts[DEVICES] = {{0}, {1}};
static __thread CUcontext pushed[MAX_CONTEXTS];
static __thread int depth;
static __thread CUstreamCaptureMode capture_mode;

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock)
#define IN_CONTEXT \
	if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT; \
	LOCKED

static void undefined(const char *what) {
	fprintf(stderr, "the CUDA double: %s\n", what);
	abort();
}

static struct block *find(CUdeviceptr address, size_t size) {
	struct block *b = blocks;
	while (b && (address < b->address || address - b->address + size > b->size)) b = b->next;
	return b;
}

static CUdeviceptr add(struct block b) {
	b.next = blocks;
	static unsigned long long ids;
	b.id = ++ids;
	*(blocks = malloc(sizeof b)) = b;
	return b.address;
}

static CUdeviceptr map(int fd, size_t size, enum kind kind, int device) {
	const char *peermem = getenv("HEADRACE_TEST_PEERMEM");
	char *bytes = mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), *address;
	if (peermem && !strcmp(peermem, "works"))
		address = mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	else
		address = mmap(0, size, peermem && *peermem ? PROT_READ | PROT_WRITE : PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	return add((struct block){(CUdeviceptr)address, bytes, size, kind, device, fd});
}

static CUresult allocate(CUdeviceptr *address, size_t size, enum kind kind) {
	if (size == 0) return CUDA_ERROR_INVALID_VALUE;
	int fd = size > CAPACITY ? -1 : memfd_create("gpu", MFD_CLOEXEC);
	if (fd < 0 || ftruncate(fd, size)) return CUDA_ERROR_OUT_OF_MEMORY;
	*address = map(fd, size, kind, pushed[depth - 1]->device);
	blocks->bytes[0] = blocks->bytes[size - 1] = 0x5a; // the driver does not clear memory
	return CUDA_SUCCESS;
}

static CUresult drop(CUdeviceptr address, enum kind kind, enum kind or_kind) {
	struct block **place = &blocks, *b;
	while ((b = *place) && b->address != address) place = &b->next;
	if (!b || (b->kind != kind && b->kind != or_kind)) return CUDA_ERROR_INVALID_VALUE;
	if (b->users) undefined("memory was freed under a copy");
	// Each importer holds a shared lock, which its death drops.
	if (b->kind == ALLOCATED && flock(b->fd, LOCK_EX | LOCK_NB)) undefined("memory was freed while another process mapped it");
	if (b->kind != PINNED) {
		munmap(b->bytes, b->size);
		munmap((void *)b->address, b->size);
		close(b->fd);
	}
	*place = b->next;
	free(b);
	return CUDA_SUCCESS;
}

static void *run(void *argument) {
	CUstream s = argument;
	LOCKED;
	for (int idle = 1;; idle = !s->first) {
		while (!s->first) pthread_cond_wait(&s->changed, &lock);
		struct work *w = s->first;
		pthread_mutex_unlock(&lock);
		if (idle) usleep(COPY_DELAY_US); // so that whoever does not wait is found out
		if (w->function) w->function(w->argument);
		else if (w->from) memmove(w->to, w->from, w->size);
		else memset(w->to, w->value, w->size);
		pthread_mutex_lock(&lock);
		if (w->to_block) w->to_block->users--;
		if (w->from_block) w->from_block->users--;
		if (!(s->first = w->next)) s->last = &s->first;
		free(w);
		s->done++;
		pthread_cond_broadcast(&s->changed);
	}
	return 0;
}

static CUstream new_stream(void) {
	CUstream s = calloc(1, sizeof *s);
	s->last = &s->first;
	pthread_t thread;
	pthread_create(&thread, 0, run, s);
	pthread_detach(thread);
	return s;
}

static CUstream resolve(CUstream s) {
	if (s && s != CU_STREAM_LEGACY && s != CU_STREAM_PER_THREAD) return s;
	CUcontext current = pushed[depth - 1];
	return current->legacy ? current->legacy : (current->legacy = new_stream());
}

static CUresult enqueue(CUstream s, struct work w) {
	s = resolve(s);
	if (w.to_block) w.to_block->users++;
	if (w.from_block) w.from_block->users++;
	*(*s->last = malloc(sizeof w)) = w;
	s->last = &(*s->last)->next;
	s->queued++;
	pthread_cond_broadcast(&s->changed);
	return CUDA_SUCCESS;
}

static CUresult wait_for(CUstream s, unsigned long count) {
	while (s && s->done < count) pthread_cond_wait(&s->changed, &lock);
	return CUDA_SUCCESS;
}

// The driver would take pageable memory, and then block.
static CUresult copy(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream s) {
	if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) undefined("a copy that would spoil another thread's graph capture");
	struct block *t = find(to, size), *f = find(from, size);
	if (!t || !f) return CUDA_ERROR_INVALID_VALUE;
	return enqueue(s, (struct work){t, f, t->bytes + (to - t->address), f->bytes + (from - f->address), size});
}

CUresult cuInit(unsigned flags) {
	const char *visible = getenv("CUDA_VISIBLE_DEVICES");
	return visible && !*visible ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
	*text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
		: error == CUDA_ERROR_NO_DEVICE   ? "no CUDA-capable device is detected"
		: error == CUDA_ERROR_INVALID_VALUE ? "invalid argument" : 0;
	return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count) { return *count = DEVICES, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { return snprintf(name, size, "Test double"), CUDA_SUCCESS; }
CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice device) { return snprintf(id, size, "0000:E%d:00.0", device), CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = &contexts[device], CUDA_SUCCESS; }

CUresult cuCtxPushCurrent(CUcontext context) {
	if (depth == MAX_CONTEXTS) undefined("contexts are pushed and not popped");
	pushed[depth++] = context;
	return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
	if (depth == 0) undefined("a context was popped on a thread that has none");
	*context = pushed[--depth];
	return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
	CUstreamCaptureMode old = capture_mode;
	capture_mode = *mode, *mode = old;
	return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
	IN_CONTEXT;
	return allocate(address, size, ALLOCATED);
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream s) {
	IN_CONTEXT;
	return allocate(address, size, POOLED);
}

CUresult cuMemFree(CUdeviceptr address) {
	IN_CONTEXT;
	return drop(address, ALLOCATED, POOLED);
}

CUresult cuMemHostRegister(void *host, size_t size, unsigned flags) {
	IN_CONTEXT;
	if (flags != CU_MEMHOSTREGISTER_PORTABLE) return CUDA_ERROR_INVALID_VALUE;
	if (find((CUdeviceptr)host, 1)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
	add((struct block){(CUdeviceptr)host, host, size, PINNED});
	return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *host) {
	IN_CONTEXT;
	return drop((CUdeviceptr)host, PINNED, PINNED);
}

CUresult cuMemHostAlloc(void **host, size_t size, unsigned flags) {
	if (flags != CU_MEMHOSTALLOC_PORTABLE) return CUDA_ERROR_INVALID_VALUE;
	return cuMemHostRegister(*host = malloc(size), size, CU_MEMHOSTREGISTER_PORTABLE);
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
	IN_CONTEXT;
	struct block *b = find(address, 1);
	if (!b) return CUDA_ERROR_NOT_FOUND;
	*base = b->address, *size = b->size;
	return CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr address, size_t size, CUmemRangeHandleType type, unsigned long long flags) {
	IN_CONTEXT;
	if (type != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD || (address | size) % getpagesize()) undefined("a dma-buf of another type, or not of whole pages");
	*(int *)handle = memfd_create("gpu", MFD_CLOEXEC); // which no adapter takes
	return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
	LOCKED;
	struct block *b = find(address, 1);
	if (b && attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(unsigned *)value = b->kind == PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
	else if (b && attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int *)value = b->device;
	else if (b && attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID) *(unsigned long long *)value = b->id;
	else return CUDA_ERROR_INVALID_VALUE;
	return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr address) {
	if (attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS) undefined("an attribute that cannot be set");
	return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
	IN_CONTEXT;
	struct block *b = find(address, 1);
	if (!b || b->kind != ALLOCATED) return CUDA_ERROR_INVALID_VALUE;
	// At the far end, so that a handle that is passed wrongly does not work.
	struct shared s = {getpid(), b->fd, b->device, b->size};
	memcpy(handle->reserved + sizeof *handle - sizeof s, &s, sizeof s);
	return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
	IN_CONTEXT;
	struct shared s;
	memcpy(&s, handle.reserved + sizeof handle - sizeof s, sizeof s);
	if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
	if (s.pid == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
	if (s.device != pushed[depth - 1]->device) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
	char path[64];
	snprintf(path, sizeof path, "/proc/%d/fd/%d", s.pid, s.fd);
	int fd = open(path, O_RDWR | O_CLOEXEC);
	if (fd < 0 || flock(fd, LOCK_SH)) return CUDA_ERROR_INVALID_HANDLE;
	*address = map(fd, s.size, IMPORTED, s.device);
	return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
	IN_CONTEXT;
	struct block *b = find(address, 1);
	if (b) flock(b->fd, LOCK_UN); // a child between fork and exec may share the descriptor
	return drop(address, IMPORTED, IMPORTED);
}

CUresult cuStreamCreate(CUstream *s, unsigned flags) {
	IN_CONTEXT;
	if (flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_NOT_SUPPORTED;
	*s = new_stream();
	return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream s) {
	IN_CONTEXT;
	s = resolve(s);
	return wait_for(s, s->queued);
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
	IN_CONTEXT;
	if (flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)) return CUDA_ERROR_INVALID_VALUE;
	*event = calloc(1, sizeof **event);
	return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) { return free(event), CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream s) {
	IN_CONTEXT;
	event->stream = resolve(s);
	event->after = event->stream->queued;
	return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
	LOCKED;
	return event->stream && event->stream->done < event->after ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
	LOCKED;
	return wait_for(event->stream, event->after);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream s) {
	IN_CONTEXT;
	return copy(to, from, size, s);
}

CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count, CUmemcpyAttributes *attributes,
			    size_t *firsts, size_t attribute_count, size_t *failed, CUstream s) {
	IN_CONTEXT;
	_Static_assert(sizeof *attributes == 24, "the size that the caller gives it");
	if (attribute_count != 1 || firsts[0] != 0 || attributes->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM || attributes->flags || !s)
		undefined("a malformed batch");
	for (*failed = count; (*failed)-- > 0;) // backwards, since no order is promised
		if (copy(to[*failed], from[*failed], sizes[*failed], s)) return CUDA_ERROR_INVALID_VALUE;
	return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream s) {
	IN_CONTEXT;
	struct block *t = find(to, size);
	if (!t) return CUDA_ERROR_INVALID_VALUE;
	return enqueue(s, (struct work){.to_block = t, .to = t->bytes + (to - t->address), .size = size, .value = value});
}

CUresult cuLaunchHostFunc(CUstream s, CUhostFn function, void *argument) {
	IN_CONTEXT;
	return enqueue(s, (struct work){.function = function, .argument = argument});
}

// These two are for tests to look at the memory.

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
	IN_CONTEXT;
	struct block *t = find(to, size);
	return t ? memcpy(t->bytes + (to - t->address), from, size), CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
	IN_CONTEXT;
	struct block *f = find(from, size);
	return f ? memcpy(to, f->bytes + (from - f->address), size), CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
