"""Finds the user's line behind an operation, and words errors around it."""

from __future__ import annotations

import functools
import linecache
import os
import sys
from types import FrameType

import torch

from gemmsmith._errors import EpilogueError
from gemmsmith._ir import Line

LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_COMMANDS = LIBRARIES[1] + "_cli" + os.sep  # they use the library as anyone does, with epilogues of their own


def user_line() -> Line | None:
    """The innermost running line outside torch and gemmsmith."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (file := frame.f_code.co_filename).startswith(LIBRARIES):
        if file.startswith(_COMMANDS):
            break
        frame = frame.f_back
    return None if frame is None else line_at(frame.f_code.co_filename, frame.f_lineno)


def line_at(file: str, number: int) -> Line:
    return _line(file, number, linecache.getline(file, number))


@functools.lru_cache(maxsize=4096)
def _line(file: str, number: int, text: str) -> Line:
    return Line(file, number, text.strip())


def located(line: Line | None, what: str, advice: str) -> str:
    """A message that says where, what, and what to do."""
    parts = [f"{line}: {what}" if line else what, f"    {line.text}" if line and line.text else "", advice]
    return "\n".join(part for part in parts if part)


def refusal(line: Line | None, what: str, advice: str) -> EpilogueError:
    return EpilogueError(located(line, f"the epilogue {what}.", advice))
