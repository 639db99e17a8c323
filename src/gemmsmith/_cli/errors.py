"""How the command line words a failure."""

import textwrap

from gemmsmith._errors import TableError


class UsageError(Exception):
    """The command cannot do what its arguments ask. The message says why, in full."""


def describe(error: BaseException) -> str:
    """The error on one line."""
    message = " ".join(str(error).split())
    if isinstance(error, UsageError | TableError):
        return message
    message = textwrap.shorten(message, 500, placeholder=" ...")  # a compiler's log runs to pages
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
