"""The errors and warnings that gemmsmith adds to Python's own."""


class EpilogueError(RuntimeError):
    """An epilogue does something that no kernel can do, such as branch on a tensor's value."""


class TableError(ValueError):
    """A table or a workload cannot be read. The message names the file, the entry and the field."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, incomplete or of an unknown kind. The message names the file and the tensor or field."""


class FusionWarning(UserWarning):
    """Part of an epilogue runs as PyTorch ops, outside the kernel."""


class RetraceWarning(UserWarning):
    """What an epilogue reads cannot be proved, so it is traced on every call."""


# Tracebacks, pickles and `-W error::gemmsmith.FusionWarning` use the public name.
for _public in (EpilogueError, TableError, CheckpointError, FusionWarning, RetraceWarning):
    _public.__module__ = "gemmsmith"
