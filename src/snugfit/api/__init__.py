"""The public functions, whose results show themselves in a notebook."""
