"""The regular expressions by which a config names layers. One that would take for ever, or all memory, is refused."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

import regex

from gemmsmith._checkpoints.settings import Settings

_SECONDS = 1  # for one name. Python's own module cannot be stopped
_MOST_REPEATS = 100_000  # this one writes them all out, and one count may be nested in another


def matcher(pattern: str, settings: Settings, field: str) -> Callable[[str], bool]:
    """Says whether a name starts with a match of `pattern`, which `field` holds."""
    held = f"holds {pattern[:200]!r}, which"
    try:
        re.compile(pattern)  # the config's writer used this dialect
        if math.prod(max(int(count), 1) for count in re.findall(r"\{(\d+)", pattern)) > _MOST_REPEATS:
            raise ValueError("its counts of repeats are too large")
        compiled = regex.compile(pattern)
    except (re.error, regex.error, OverflowError, RecursionError, ValueError) as error:
        raise settings.error(field, f"{held} is not a regular expression that can be used: {error}") from error

    def matches(name: str) -> bool:
        try:
            return compiled.match(name, timeout=_SECONDS) is not None
        except TimeoutError:
            raise settings.error(field, f"{held} takes too long to match with {name}.") from None

    return matches
