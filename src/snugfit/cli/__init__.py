"""The command line: a small module per verb."""
