"""Turns elementwise functions into C++ through the tracer and the lowering, and runs that on the CPU."""

import ctypes
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

from gemmsmith._backends.hopper import expression
from gemmsmith._backends.hopper.expression import STORAGE, carried, statements
from gemmsmith._epilogue.lower import is_pointwise, lower
from gemmsmith._epilogue.scalar import Value, leaf
from gemmsmith._epilogue.trace import trace
from gemmsmith._ir import VIEWS, Number, Ref

INCLUDE = Path(expression.__file__).with_name("include")
SHIM = Path(__file__).with_name("host_shim.h")
NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}


def headers():
    """The two headers as one text, which is how NVRTC gets them."""
    text = (INCLUDE / "types.cuh").read_text() + (INCLUDE / "math.cuh").read_text()
    return text.replace("#pragma once", "").replace('#include "types.cuh"', "")


def traced(function, inputs):
    """The function takes only captures, so that any of its inputs may have any dtype."""
    return trace(lambda acc, *xs: function(*xs), tuple(inputs), inputs, (1, 1), torch.float32, torch.device("cpu"))


@dataclass(frozen=True)
class Lowered:
    """Each leaf's source is a position in `tensors`: the inputs, then the numbers as 0-d tensors."""

    outputs: list[Value]
    tensors: list[torch.Tensor]
    shape: tuple[int, ...]

    def body(self, stored=None, fast_math=False, written=None):
        """C++ for element i, where `p` points to the tensors and then the outputs.

        It computes as if for `stored` dtypes, and writes `written` ones: fp32 shows the error before rounding.
        """

        def load(value):
            tensor = self.tensors[value.source]
            return f"widen(((const {STORAGE[tensor.dtype]}*)p[{value.source}])[{'i' if tensor.ndim else 0}])"

        natural = [output.dtype for output in self.outputs]
        lines, results = statements(self.outputs, load, stored or natural, fast_math)
        for slot, (result, dtype) in enumerate(zip(results, written or natural, strict=True), len(self.tensors)):
            name = STORAGE[dtype]
            lines.append(f"(({name}*)p[{slot}])[i] = narrow<{name}>({carried(dtype)}({result}));")
        return "\n".join(lines)


def lowered(function, inputs):
    """Views are taken to be broadcasts, which is all that elementwise functions make."""
    result = traced(function, inputs)
    program, count = result.program, len(result.inputs)
    values = {
        Number(slot, type(number)): leaf(count + slot, NUMBER_DTYPES[type(number)])
        for slot, number in enumerate(result.numbers)
    }
    for index, node in enumerate(program.nodes[1:], 1):
        if node.kind == "input":
            values[Ref(index)] = leaf(node.args[0], node.dtype)
        elif node.kind in VIEWS:
            values[Ref(index)] = values[node.args[0]]
        else:
            assert is_pointwise(node, program), node
            if node.dtype is not None:
                values[Ref(index)] = lower(node, values.__getitem__, program)
    numbers = [torch.tensor(number, dtype=NUMBER_DTYPES[type(number)]) for number in result.numbers]
    outputs = [values[Ref(index)] for index in program.outputs]
    return Lowered(outputs, [*result.inputs, *numbers], program.nodes[program.outputs[0]].shape)


class Library:
    """Bodies from `Lowered.body`, compiled together by g++."""

    def __init__(self, bodies, folder):
        self.names = {body: f"case_{i}" for i, body in enumerate(dict.fromkeys(bodies))}
        loops = [
            f'extern "C" void {name}(void** p, int n) {{\nfor (int i = 0; i < n; ++i) {{\n{body}\n}}\n}}\n'
            for body, name in self.names.items()
        ]
        source, binary = folder / "cases.cpp", folder / "cases.so"
        source.write_text(headers() + "".join(loops), encoding="utf-8")
        # Undefined behaviour that g++ happens to get right may go wrong on the GPU, so it traps.
        checks = [
            "-fsanitize=signed-integer-overflow,shift,integer-divide-by-zero",
            "-fsanitize-undefined-trap-on-error",
        ]
        flags = ["-std=c++20", "-shared", "-fPIC", "-ffp-contract=off", "-trigraphs", "-include", SHIM, *checks]
        done = subprocess.run(["g++", *flags, source, "-o", binary], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:4000]
        self.library = ctypes.CDLL(str(binary))

    def run(self, body, lowered, written=None):
        outputs = [torch.empty(lowered.shape, dtype=dtype) for dtype in written or [x.dtype for x in lowered.outputs]]
        pointers = [tensor.data_ptr() for tensor in (*lowered.tensors, *outputs)]
        getattr(self.library, self.names[body])((ctypes.c_void_p * len(pointers))(*pointers), outputs[0].numel())
        return outputs


def run(function, inputs, folder):
    """The function's results, computed by its generated code."""
    code = lowered(function, inputs)
    body = code.body()
    return Library([body], folder).run(body, code)
