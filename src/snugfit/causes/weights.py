"""What is usual for a model's weights. Several causes compare a heap with these figures."""

from snugfit.records.sizes import MIB

USUAL_COPIES = 4  # A weight, its gradient and Adam's two slots.
MOST_COPIES = 6  # With the temporaries of an update. No optimizer keeps more.
COPIES_IN_TWO_MODELS = 2 * USUAL_COPIES
DOZENS = 24  # More copies than the equal layers of most models account for.
TALL = 16  # Rows to a column. Only a Flatten or a vocabulary makes a weight so tall.
TINY = MIB  # A first layer's weight. Its refusal says nothing about the size of the model.
