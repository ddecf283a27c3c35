from snugfit.pool.bfc import *
from snugfit.pool.trace_file import parse_trace
def read_trace(p): return parse_trace(open(p),p)
