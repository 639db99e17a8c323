"""Says once what is not fused, and what is traced again and again."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from gemmsmith._epilogue.lines import user_line
from gemmsmith._epilogue.plan import Unfused
from gemmsmith._errors import FusionWarning, RetraceWarning
from gemmsmith._ir import Line

_MAX_REMEMBERED = 4096
_unfused_under: dict[str, tuple[object, list[object]]] = {}
_retraced: set[str] = set()


class Notice:
    """A FusionWarning, ready to be given."""

    def __init__(self, unfused: Sequence[Unfused]) -> None:
        cause = next((entry for entry in unfused if entry.reason), unfused[0])
        self.line = cause.line or next((entry.line for entry in unfused if entry.line), None) or user_line()
        others = dict.fromkeys(entry.name for entry in unfused if entry.name != cause.name)
        self.message = (
            f"{self.line}: {cause.name} is not fused: {cause.reason or 'no kernel computes it'}. It runs in PyTorch"
            + (f", and so {'do' if len(others) > 1 else 'does'} {', '.join(others)}." if others else ".")
        )

    def give(self) -> None:
        """Once, and once more whenever the filters have changed: they may have been made strict."""
        filters = warnings.filters
        seen = _unfused_under.get(self.message)
        if seen is None or seen[0] is not filters or seen[1] != filters:
            _warn(self.message, FusionWarning, self.line)
            if len(_unfused_under) >= _MAX_REMEMBERED:
                _unfused_under.clear()
            _unfused_under[self.message] = filters, list(filters)


def retracing(reason: str) -> None:
    if reason not in _retraced:
        _warn(f"The epilogue is traced on every call, which is slow: {reason}", RetraceWarning, user_line())
        if len(_retraced) >= _MAX_REMEMBERED:
            _retraced.clear()
        _retraced.add(reason)


def _warn(message: str, category: type[Warning], line: Line | None) -> None:
    warnings.warn_explicit(message, category, *((line.file, line.number) if line else ("<unknown>", 0)))
