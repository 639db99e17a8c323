"""Reads a Hopper kernel's machine code for a fault that shows on a GPU only when the timing is right."""

import re
import subprocess

import pytest

LINE = re.compile(r"^(\.L_\w+):|/\*\w+\*/\s+(@\S+\s+)?([A-Z][\w.]*)\s*(.*?)\s*;", re.MULTILINE)


def disassembled(cubin, folder):
    (path := folder / "kernel.cubin").write_bytes(cubin)
    program = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path
    return subprocess.run([program, path], capture_output=True, text=True, check=True).stdout


def _written(name, operands):
    found = re.match(r"(?:U?P\w+, )?R(\d+)" if name.startswith(("SHFL", "LOP3", "ATOM")) else r"R(\d+)", operands)
    width = (
        4 if re.search(r"\.128|^LDSM.*\.4$", name) else 2 if re.search(r"\.64|\.WIDE|^LDSM.*\.2$|^CS2R$", name) else 1
    )
    return set(range(int(found[1]), int(found[1]) + width)) if found else set()


def early_writes(code):
    """The instructions that, on some path, write a register which a running product reads as its left operand."""
    lines = LINE.findall(code)
    labels = {line[0]: at for at, line in enumerate(lines)}
    found, seen, paths = set(), set(), [(0, ((),))]  # the registers of each group of products; the last is still open
    while paths:
        at, groups = path = paths.pop()
        if path in seen or at == len(lines):
            continue
        seen.add(path)
        _, condition, name, operands = lines[at]
        if "GMMA" in name:
            if left := re.match(r"R\d+, R(\d+),", operands):
                groups = (*groups[:-1], tuple(sorted({*groups[-1], *range(int(left[1]), int(left[1]) + 4)})))
            groups = (*groups, ())[-64:] if "gsb0" in operands else groups
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.split()[-1], 16) :]
        elif any(_written(name, operands).intersection(group) for group in groups):
            found.add(at)
        if name.startswith("BRA"):
            paths.append((labels[re.search(r"\.L_\w+", operands)[0]], groups))
        if condition or not name.startswith(("BRA", "EXIT", "BPT")) or "," in operands:
            paths.append((at + 1, groups))
    return [" ".join(lines[at][2:]) for at in sorted(found)]
