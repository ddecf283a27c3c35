from snugfit.pool.layout cimport Arena

cdef class Core:
    cdef Arena* arena
    cdef dict edges         # From a region's address to its edge, a slot that is always in use.
    cdef list spare_edges
