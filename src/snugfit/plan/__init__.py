"""From a script to a Trace, without allocating, and from that to a Plan."""
