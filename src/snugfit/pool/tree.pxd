from snugfit.pool.layout cimport Key, Node

cdef bint tree_add(Node** root, Key key, Node** spares) noexcept nogil
cdef Key tree_pop(Node** root, Key key, Node** spares) noexcept nogil
cdef Key tree_find(Node* node, Key key) noexcept nogil
cdef Key tree_last(Node* node) noexcept nogil
cdef void tree_free(Node* node) noexcept nogil
