"""One reader for each writer of log lines. Importing a reader registers its patterns."""

from snugfit.logs.readers import bfc, cuda, host, onnxruntime, pytorch, script, tensorflow, xla

__all__ = ["bfc", "cuda", "host", "onnxruntime", "pytorch", "script", "tensorflow", "xla"]
