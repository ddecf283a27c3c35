"""Terminal, JSON and HTML views of the records."""
