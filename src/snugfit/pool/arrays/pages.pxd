from libc.stdint cimport uint32_t, uint64_t

from snugfit.pool.layout cimport Arena

cdef void zero(uint64_t start, uint64_t size) noexcept nogil
cdef void discard_holes(Arena* arena, uint32_t edge) noexcept nogil
cdef void discard_chunk(Arena* arena, uint64_t start) noexcept nogil
