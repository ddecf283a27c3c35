"""Planning and fitting Keras 2 and 3, on each back end."""
