"""Cards: the table of models, what each framework takes of one, and the door to NVML."""
