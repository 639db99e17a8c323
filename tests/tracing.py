"""Traces an epilogue, and runs its program on the reference back end."""

import torch

from gemmsmith._backends.reference import evaluate
from gemmsmith._epilogue.trace import trace

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
BF16 = torch.bfloat16
M, N = 6, 16


def random_tensor(*shape, dtype=torch.float32, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def traced(epilogue, *args, shape=(M, N), dtype=BF16, device=CPU, **options):
    known = [argument for argument in args if isinstance(argument, torch.Tensor)]
    return trace(epilogue, args, known, shape, dtype, device, **options)


def outputs(found, acc):
    """The outputs as they are held, before the rounding that storing them would add."""
    values = {0: acc}
    evaluate(found.program, range(1, len(found.program.nodes)), values, found.inputs, found.numbers, CPU)
    return [values[output] for output in found.program.outputs]


def run(epilogue, acc, *args, dtype=BF16):
    (result,) = outputs(traced(epilogue, *args, shape=tuple(acc.shape), dtype=dtype), acc)
    return result


def as_tuple(result):
    return (result,) if isinstance(result, torch.Tensor) else tuple(result)


def ops(found):
    return [str(node.op).split(".")[1] for node in found.program.nodes if node.kind == "op"]
