"""Starting a command, and leaving its output, signals and processes as they would be alone."""
