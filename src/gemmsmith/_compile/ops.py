"""The custom ops that stand for our calls in a compiled graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith._call import call
from gemmsmith._compile import quantized
from gemmsmith._compile.recipe import Recipe, acc_shape, parse
from gemmsmith._compile.replay import Replay
from gemmsmith._compile.saved import ShapeLog
from gemmsmith._torch import any_autocast, in_mode_handler, no_autocast, views_in_force

_library = torch.library.Library("gemmsmith", "FRAGMENT")

# The first input and the first result stand alone: checkpointing looks at each to know whose random state to keep.
_SCHEMA = "(str recipe, Tensor first, Tensor[] others, SymInt[] sizes) -> (Tensor, Tensor[])"

Kernel = Callable[[Any, list[Tensor], list[int]], list[Tensor]]


def define(name: str, real: Kernel, fake: Kernel, parse: Callable[[str], Any] = parse) -> Callable[..., list[Tensor]]:
    """An op for each way to tag it, with its text read by `parse`. Returns a function that calls the right one."""

    def adapted(kernel: Kernel, is_fake: bool) -> Callable[..., tuple[Tensor, list[Tensor]]]:
        def run(text: str, first: Tensor, others: list[Tensor], sizes: list[int]) -> tuple[Tensor, list[Tensor]]:
            # A compiled graph's first run is watched by a mode. Its backward may be called under an autocast that its
            # forward never saw, and the graph's dtypes must still hold.
            if not torch.is_grad_enabled() and not in_mode_handler() and not any_autocast():
                tensors = [first, *others]
                if text[0] == quantized.MARK:
                    text, tensors, sizes = quantized.joined(text, tensors, sizes, is_fake)
                results = kernel(parse(text), tensors, sizes)
                return results[0], results[1:]
            with torch.no_grad(), views_in_force(), no_autocast():
                return run(text, first, others, sizes)

        return run

    variants = {}
    for random, on_host in itertools.product((False, True), repeat=2):
        full = name + "_random" * random + "_on_host" * on_host
        tags = [torch.Tag.nondeterministic_seeded] * random + [torch.Tag.cudagraph_unsafe] * on_host
        _library.define(full + _SCHEMA, tags=[torch.Tag.needs_exact_strides, *tags])
        _library.impl(full, adapted(real, False), "CompositeExplicitAutograd")
        torch.library.register_fake(f"gemmsmith::{full}", adapted(fake, True), lib=_library)
        variants[random, on_host] = getattr(torch.ops.gemmsmith, full).default

    def op(text: str, tensors: Sequence[Tensor], sizes: Sequence[Any], *, random: bool, on_host: bool) -> list[Tensor]:
        """`on_host` says that it reads the host's memory, so that a CUDA graph would replay stale values."""
        text, tensors, sizes = quantized.apart(text, tensors, sizes)
        first, others = variants[random, on_host](text, tensors[0], list(tensors[1:]), list(sizes))
        return [first, *others]

    return op


def fresh(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """An op promises contiguous results in memory of their own. Only those that are views need copying."""
    taken, owned = set(map(Tensor.data_ptr, inputs)), []
    for result in results:
        address = result.data_ptr()
        if address in taken or result.storage_offset() or not result.is_contiguous():
            result = result.clone(memory_format=torch.contiguous_format)
        taken.add(address)
        owned.append(result)
    return owned


def _run(recipe: Recipe, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    operands, args, bias = recipe.unpack(tensors, sizes)
    return fresh(call(recipe.signature, operands, recipe.epilogue, args, bias, recipe.options), tensors)


def fake_run(recipe: Recipe, tensors: list[Tensor], sizes: list[int]) -> tuple[list[Tensor], ShapeLog]:
    """Symbolic shapes come from running the epilogue on fake tensors."""
    operands, args, _ = recipe.unpack(tensors, sizes, fake=True)
    # This restores autograd's keys, which take composite ops apart. Met whole, `nll_loss` ignores its `reduction`.
    with torch.inference_mode(False), torch.no_grad():
        acc = operands[0].new_empty(acc_shape(recipe.signature, operands), dtype=recipe.dtype)
        log = ShapeLog(acc.shape)
        results = Replay(recipe.epilogue.graph, recipe.epilogue.autocast, log)(acc, *args)
    return [r.new_empty(r.shape, dtype=dtype) for r, dtype in zip(results, recipe.results, strict=True)], log


product = define("product", _run, lambda *arguments: fake_run(*arguments)[0])
