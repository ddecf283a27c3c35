"""`snugfit doctor`: the checks, and the probes of each framework."""
