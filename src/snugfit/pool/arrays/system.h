/* Page calls that only Linux defines in the way that is needed. Elsewhere they decline. */
#pragma once
#include <stdint.h>
#include <sys/mman.h>

#ifdef __linux__
/* Private anonymous pages cost no RAM afterwards, and read as zeros. */
static inline int discard_pages(uint64_t start, uint64_t size) {
    return madvise((void *)start, size, MADV_DONTNEED) == 0;
}

static inline int is_resident(uint64_t page) {
    unsigned char state = 1;
    mincore((void *)page, 1, &state);
    return state & 1;
}
#else
#define discard_pages(start, size) 0
#define is_resident(page) 1
#endif
