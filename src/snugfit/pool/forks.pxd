from snugfit.pool.layout cimport Arena

cdef void enrol(Arena* arena) noexcept nogil
cdef void withdraw(Arena* arena) noexcept nogil
