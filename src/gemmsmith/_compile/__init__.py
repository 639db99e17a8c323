"""Our products under `torch.compile`.

Dynamo traces the epilogue into a graph of its own, and lifts and guards what that reads (capture.py). The graph is
written down as text (encode.py), which travels inside one custom op (lower.py, ops.py), so a cached graph needs nothing
from the process that compiled it. At run time the text is an epilogue again (replay.py), and takes the eager path at
the concrete sizes. That is why the values and the kernels are those of an eager call.
"""
