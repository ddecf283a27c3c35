"""What `run` and `doctor` both read: the cards, who holds them, and the limits."""
