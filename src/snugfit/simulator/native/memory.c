/* The cards' memory: counted, and backed by host pages only where something is written.
 *
 *   start                                                      start + SPAN
 *   | ............. free ............. | block | free | block | block |
 *
 * Blocks are placed downwards, at the first fit, as the driver places them: PyTorch breaks ties
 * between cached blocks by address. `written` has a byte for each CHUNK of the span, and a chunk
 * whose byte is 0 holds zeros.
 */
#include "card.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#define SPAN ((size_t)1 << 43)
enum { CHUNK = 16 << 10, ALIGNMENT = 512 };
enum { UNREGISTERED, HOST, DEVICE, MANAGED }; /* cudaMemoryType */

typedef struct { char *start; size_t bytes, counted; int card, kind; } Block;
typedef struct { Block *blocks; size_t count; } Blocks; /* Highest address first. */

static Blocks in_span, registered;
static char *start, *written;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }
__attribute__((constructor)) static void survive_fork(void) { pthread_atfork(lock, unlock, unlock); }

static size_t round_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }
static size_t least(size_t one, size_t other) { return one < other ? one : other; }
static int is_in_span(const char *address) { return start && (size_t)(address - start) < SPAN; }

static char *untouched(size_t bytes) {
    char *pages = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) return NULL;
    madvise(pages, bytes, MADV_NOHUGEPAGE);
    madvise(pages, bytes, MADV_DONTDUMP);
    return pages;
}

static void insert(Blocks *list, Block block) {
    list->blocks = realloc(list->blocks, (list->count + 1) * sizeof block);
    size_t at = list->count++;
    for (; at && list->blocks[at - 1].start < block.start; at--) list->blocks[at] = list->blocks[at - 1];
    list->blocks[at] = block;
}

/* The block that holds the address, or one of zeros. */
static Block find(Blocks *list, const char *address, int removes) {
    Block found = {0};
    lock();
    size_t low = 0, high = list->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (list->blocks[middle].start > address) low = middle + 1;
        else high = middle;
    }
    if (low < list->count && address < list->blocks[low].start + list->blocks[low].bytes) {
        found = list->blocks[low];
        if (removes) memmove(list->blocks + low, list->blocks + low + 1, (--list->count - low) * sizeof found);
    }
    unlock();
    return found;
}

static int count(int card, int64_t bytes) {
    lock();
    int64_t used = snugfit_state.used[card] + bytes;
    int fits = bytes <= 0 || used <= snugfit_state.limit;
    if (fits) snugfit_state.used[card] = used;
    if (fits && used > snugfit_state.peak[card]) snugfit_state.peak[card] = used;
    unlock();
    return fits;
}

static int open_span(void) {
    char *pages = untouched(SPAN + GRANULE);
    if (pages && (written = untouched(SPAN / CHUNK))) start = (char *)round_up((size_t)pages, GRANULE);
    return start != NULL;
}

static int allocate(void **address, size_t bytes, int kind, int is_counted) {
    *address = NULL;
    if (!bytes) return 0;
    if (bytes > SPAN) return OUT_OF_MEMORY;
    size_t step = bytes > GRANULE / 2 ? GRANULE : ALIGNMENT; /* The driver packs small requests. */
    bytes = round_up(bytes, step);
    Block block = {NULL, bytes, is_counted ? bytes : 0, current_card, kind};
    if (!count(block.card, block.counted)) return OUT_OF_MEMORY;
    lock();
    int has_span = start || open_span();
    size_t top = has_span ? SPAN : 0;
    for (Block *next = in_span.blocks; next < in_span.blocks + in_span.count; next++) {
        if (top >= next->start - start + next->bytes + bytes) break;
        top = (next->start - start) / step * step;
    }
    if (top >= bytes) {
        *address = block.start = start + top - bytes;
        insert(&in_span, block);
    }
    unlock();
    if (*address) return 0;
    count(block.card, -block.counted);
    return has_span ? OUT_OF_MEMORY : snugfit_refuse("mmap, for the card's address space (see ulimit -v)");
}

/* Zeros any memory, and gives its whole pages back to the system. */
void snugfit_zero(char *address, size_t bytes) {
    size_t page = getpagesize(), head = least(bytes, -(size_t)address % page), tail = (bytes - head) % page;
    if (bytes < 16 * CHUNK || madvise(address + head, bytes - head - tail, MADV_DONTNEED)) head = bytes;
    memset(address, 0, head);
    memset(address + bytes - tail, 0, tail);
}

void snugfit_mark_written(char *address, size_t bytes) {
    if (!bytes || !is_in_span(address)) return;
    size_t first = (address - start) / CHUNK, last = (address - start + bytes - 1) / CHUNK;
    memset(written + first, 1, last - first + 1);
}

static char *first_written(const char *address, size_t bytes) {
    size_t first = (address - start) / CHUNK, last = (address - start + bytes - 1) / CHUNK;
    char *mark = bytes ? memchr(written + first, 1, last - first + 1) : NULL;
    return mark ? start + (mark - written) * CHUNK : NULL;
}

/* Zeros memory of the card, at no cost where nothing was written. */
static void clear(char *address, size_t bytes) {
    for (char *end = address + bytes, *from; address < end && (from = first_written(address, end - address));) {
        if (from < address) from = address;
        for (address = from; address < end && written[(address - start) / CHUNK];) {
            size_t step = least(end - address, CHUNK - (address - start) % CHUNK);
            if (step == CHUNK) written[(address - start) / CHUNK] = 0;
            address += step;
        }
        snugfit_zero(from, address - from);
    }
}

static int release(void *address) {
    Block block = find(&in_span, address, 0);
    if (block.start != address) return INVALID_VALUE;
    if (!address) return 0;
    if (block.kind != DEVICE) snugfit_zero(address, block.bytes); /* The host writes to it unseen. */
    else clear(address, block.bytes);
    find(&in_span, address, 1);
    count(block.card, -block.counted);
    return 0;
}

int cuMemAlloc_v2(void **address, size_t bytes) { return allocate(address, bytes, DEVICE, 1); }
int cudaMalloc(void **address, size_t bytes) { return fail(cuMemAlloc_v2(address, bytes)); }
int cudaFree(void *address) { return release(address); }
/* The driver moves managed memory to the host when the card is full, so it is not counted. */
int cudaMallocManaged(void **address, size_t bytes) { return allocate(address, bytes, MANAGED, 0); }
int cudaHostAlloc(void **address, size_t bytes) { return allocate(address, bytes, HOST, 0); }
ALSO(cudaMallocAsync, cudaMalloc) ALSO(cuMemAllocAsync, cuMemAlloc_v2) ALSO(cuMemAllocFromPoolAsync, cuMemAlloc_v2)
ALSO(cuMemAllocManaged, cudaMallocManaged) ALSO(cudaMallocHost, cudaHostAlloc)
ALSO(cuMemHostAlloc, cudaHostAlloc) ALSO(cuMemAllocHost_v2, cudaHostAlloc)
ALSO(cuMemFree_v2, cudaFree) ALSO(cudaFreeAsync, cudaFree) ALSO(cuMemFreeAsync, cudaFree)
ALSO(cudaFreeHost, cudaFree) ALSO(cuMemFreeHost, cudaFree) ALSO(cuMemAddressFree, cudaFree)

int cudaHostRegister(void *address, size_t bytes) {
    lock();
    insert(&registered, (Block){address, bytes, 0, current_card, HOST});
    unlock();
    return 0;
}
int cudaHostUnregister(void *address) { return find(&registered, address, 1).start ? 0 : INVALID_VALUE; }
int cudaHostGetDevicePointer(void **on_card, void *address) { *on_card = address; return 0; }
ALSO(cuMemHostRegister_v2, cudaHostRegister) ALSO(cuMemHostUnregister, cudaHostUnregister)
ALSO(cuMemHostGetDevicePointer_v2, cudaHostGetDevicePointer)

int cudaMemGetInfo(size_t *free, size_t *total) {
    *free = snugfit_state.memory - least(snugfit_state.memory, snugfit_state.used[current_card]);
    *total = snugfit_state.total;
    return 0;
}
ALSO(cuMemGetInfo_v2, cudaMemGetInfo)

int cuMemPoolGetAttribute(void *pool, int name, int64_t *value) {
    switch (name) { /* CUmemPool_attribute: what it keeps back, and its use now and at most. */
    case 4: return *value = 0;
    case 5: case 7: *value = snugfit_state.used[current_card]; return 0;
    case 6: case 8: *value = snugfit_state.peak[current_card]; return 0;
    default: return snugfit_refuse("cuMemPoolGetAttribute");
    }
}

/* Addresses and memory apart, as expandable segments take them. */
typedef struct { int type, handle_types, location_type, location; } Request;
enum { AT_DEVICE = 1 };

int cuMemGetAllocationGranularity(size_t *bytes) { *bytes = GRANULE; return 0; }
int cuMemAddressReserve(void **address, size_t bytes) { return allocate(address, bytes, DEVICE, 0); }
int cuMemUnmap(char *address, size_t bytes) { clear(address, bytes); return 0; }
int cuMemCreate(Block **handle, size_t bytes, const Request *request) {
    int is_on_card = request->location_type == AT_DEVICE;
    Block block = {NULL, bytes, is_on_card ? bytes : 0, is_on_card ? request->location : 0, DEVICE};
    if (!count(block.card, block.counted)) return OUT_OF_MEMORY;
    *(*handle = malloc(sizeof block)) = block;
    return 0;
}
int cuMemRelease(Block *handle) {
    count(handle->card, -handle->counted);
    free(handle);
    return 0;
}

/* A module's constants lie outside any pool, and their sizes are in code that is never read. So each
 * gets a place of its own for as much as is ever copied, and may run on over its neighbours'. */
int cuModuleGetGlobal_v2(char **address, size_t *bytes) {
    static const size_t ROOM = (size_t)1 << 34;
    static char *constants;
    static size_t made;
    int error = constants ? 0 : cuMemAddressReserve((void **)&constants, 2 * ROOM);
    if (address) *address = constants + __atomic_fetch_add(&made, GRANULE, __ATOMIC_RELAXED) % ROOM;
    if (bytes) *bytes = ROOM;
    return error;
}
int cudaGetSymbolAddress(char **address) { return cuModuleGetGlobal_v2(address, NULL); }

/* What an address is. */
static Block block_at(const char *address) { return find(is_in_span(address) ? &in_span : &registered, address, 0); }

typedef struct { int kind, card; const void *on_card, *on_host; } Pointer;

int cudaPointerGetAttributes(Pointer *pointer, const char *address) {
    Block block = block_at(address);
    *pointer = (Pointer){block.kind, block.card, block.kind ? address : NULL, block.kind == DEVICE ? NULL : address};
    return 0;
}

int cuMemGetAddressRange_v2(void **first, size_t *bytes, const char *address) {
    Block block = block_at(address);
    if (first) *first = block.start;
    if (bytes) *bytes = block.bytes;
    return block.start ? 0 : INVALID_VALUE;
}

int cuPointerGetAttribute(void *value, int name, const char *address) {
    Block block = block_at(address);
    if (!block.start) return INVALID_VALUE;
    switch (name) { /* CUpointer_attribute */
    case 1: *(void **)value = context_of(block.card); return 0;
    case 2: *(int *)value = block.kind == HOST ? HOST : DEVICE; return 0;
    case 3: case 4: *(const void **)value = address; return 0;
    case 8: *(char *)value = block.kind == MANAGED; return 0;
    case 9: *(int *)value = block.card; return 0;
    case 11: *(void **)value = block.start; return 0;
    case 12: *(size_t *)value = block.bytes; return 0;
    case 14: return *(int *)value = 0; /* No kind of handle can share it. */
    default: return snugfit_refuse("cuPointerGetAttribute");
    }
}

/* Copies. One that is too large to make leaves zeros. */
static __thread int64_t is_frozen, count_to_read = -1;

/* While a kernel's host code runs for its allocations alone, it must not write to the card. */
void snugfit_freeze(int64_t freezes) { is_frozen = freezes; }
/* A kernel that counts, such as nonzero's, is skipped, so its host code is told the count. */
void snugfit_answer_counts(int64_t count) { count_to_read = count; }

static int is_on_card(const char *address) { return is_in_span(address) && block_at(address).kind == DEVICE; }

int cudaMemcpy(char *to, const char *from, size_t bytes) {
    int to_card = is_on_card(to), from_card = is_on_card(from);
    if (to_card != from_card)
        __atomic_add_fetch(to_card ? &snugfit_state.bytes_to_card : &snugfit_state.bytes_to_host, bytes, __ATOMIC_RELAXED);
    if (!bytes || (to_card && is_frozen)) return 0;
    int is_skipped = (to_card || from_card) && bytes > (size_t)snugfit_state.largest_copy;
    if (from_card && !to_card && count_to_read >= 0 && bytes <= sizeof count_to_read) {
        memcpy(to, &count_to_read, bytes);
    } else if (is_skipped || (from_card && !first_written(from, bytes))) {
        (to_card ? clear : snugfit_zero)(to, bytes);
    } else {
        memmove(to, from, bytes);
        if (to_card) snugfit_mark_written(to, bytes);
    }
    return 0;
}
ALSO(cudaMemcpyAsync, cudaMemcpy) ALSO(cuMemcpy, cudaMemcpy) ALSO(cuMemcpyAsync, cudaMemcpy)
ALSO(cuMemcpyHtoD_v2, cudaMemcpy) ALSO(cuMemcpyHtoDAsync_v2, cudaMemcpy)
ALSO(cuMemcpyDtoH_v2, cudaMemcpy) ALSO(cuMemcpyDtoHAsync_v2, cudaMemcpy)
ALSO(cuMemcpyDtoD_v2, cudaMemcpy) ALSO(cuMemcpyDtoDAsync_v2, cudaMemcpy)

int cudaMemcpyPeer(char *to, long to_card, const char *from, long from_card, size_t bytes) {
    return cudaMemcpy(to, from, bytes);
}
ALSO(cudaMemcpyPeerAsync, cudaMemcpyPeer) ALSO(cuMemcpyPeerAsync, cudaMemcpyPeer)

int cudaMemcpy2D(char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t width, size_t rows) {
    for (size_t row = 0; row < rows; row++) cudaMemcpy(to + row * to_pitch, from + row * from_pitch, width);
    return 0;
}
ALSO(cudaMemcpy2DAsync, cudaMemcpy2D)

static int fill(char *to, unsigned pattern, size_t width, size_t bytes) {
    if (is_frozen || !bytes) return 0;
    if (!pattern || bytes > (size_t)snugfit_state.largest_copy) {
        (is_on_card(to) ? clear : snugfit_zero)(to, bytes);
    } else {
        for (size_t at = 0; at < bytes; at += width) memcpy(to + at, &pattern, width);
        if (is_on_card(to)) snugfit_mark_written(to, bytes);
    }
    return 0;
}
int cudaMemset(char *to, unsigned char value, size_t bytes) { return fill(to, value, 1, bytes); }
int cuMemsetD32_v2(char *to, unsigned value, size_t words) { return fill(to, value, 4, 4 * words); }
ALSO(cudaMemsetAsync, cudaMemset) ALSO(cuMemsetD8_v2, cudaMemset) ALSO(cuMemsetD8Async, cudaMemset)
ALSO(cuMemsetD32Async, cuMemsetD32_v2)

/* PyTorch's allocator tells c10::reportMemoryUsageToProfiler of each block that it hands out.
 * Clearing the block here makes the output of a skipped kernel zeros, not its last user's values. */
#define REPORT _ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE
void REPORT(char *address, int64_t bytes, size_t allocated, size_t reserved, long device) {
    static __typeof__(REPORT) *report;
    if (!report) report = real_dlsym(loaded_library("libc10.so"), __func__);
    if (bytes > 0 && is_in_span(address)) clear(address, bytes);
    if (report && report != REPORT) report(address, bytes, allocated, reserved, device);
}

/* TensorFlow reaches BFCAllocator::AllocateRaw through its table of virtual functions, so its blocks
 * can be cleared likewise. The class moved to the tsl namespace in 2.11. */
int64_t snugfit_last_refused;
#define CLEARING(ALLOCATE) \
    char *ALLOCATE(void *allocator, size_t alignment, size_t bytes, const void *attributes) { \
        static __typeof__(ALLOCATE) *real; \
        if (!real) real = real_dlsym(loaded_library("libtensorflow_framework.so.2"), __func__); \
        char *address = real(allocator, alignment, bytes, attributes); \
        if (is_in_span(address)) clear(address, bytes); \
        if (!address && bytes) snugfit_last_refused = bytes; \
        return address; \
    }
CLEARING(_ZN3tsl12BFCAllocator11AllocateRawEmmRKNS_20AllocationAttributesE)
CLEARING(_ZN10tensorflow12BFCAllocator11AllocateRawEmmRKNS_20AllocationAttributesE)

/* A device's memory limit is read from its allocator's statistics, and Grappler swaps tensors to the
 * host to stay within it. A pool that is really larger must report the limit that it stands for. */
typedef struct { int64_t allocations, in_use, peak, largest, limit; } Statistics; /* Its first fields. */
int64_t snugfit_reported_limit;
#define REPORTING(GET_STATS) \
    void *GET_STATS(void *result, void *allocator) { \
        static __typeof__(GET_STATS) *real; \
        if (!real) real = real_dlsym(loaded_library("libtensorflow_framework.so.2"), __func__); \
        Statistics *statistics = real(result, allocator); \
        if (snugfit_reported_limit) statistics->limit = least(statistics->limit, snugfit_reported_limit); \
        return statistics; \
    }
#ifdef __x86_64__ /* There a large result's address is the first argument. */
REPORTING(_ZN3tsl12BFCAllocator8GetStatsEv)
REPORTING(_ZN10tensorflow12BFCAllocator8GetStatsEv)
#endif
