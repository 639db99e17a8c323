"""How the command line words a failure."""


class UsageError(Exception):
    """The command cannot do what its arguments ask. The message says why, in full."""


def describe(error: BaseException) -> str:
    """The error on one line."""
    message = " ".join(str(error).split())
    if isinstance(error, UsageError):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
