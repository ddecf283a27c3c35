/* The few machine instructions that Python has no words for. */
#pragma once
#include <sched.h>

typedef unsigned __int128 Key;

#define lowest_bit(word) __builtin_ctzll(word)
#define highest_bit(word) (63 - __builtin_clzll(word))
#define prefetch(pointer) __builtin_prefetch(pointer)

/* Held for nanoseconds, and never while calling Python, so waiting threads only yield. */
static inline void lock(int *flag) {
    while (__builtin_expect(__atomic_exchange_n(flag, 1, __ATOMIC_ACQUIRE), 0)) sched_yield();
}

static inline void unlock(int *flag) { __atomic_store_n(flag, 0, __ATOMIC_RELEASE); }
