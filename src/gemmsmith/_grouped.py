"""The public grouped product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gemmsmith._call import call
from gemmsmith._epilogue.by_group import ByGroup, PerGroup
from gemmsmith._list_call import call_list
from gemmsmith._list_members import is_list, members
from gemmsmith._products import captured
from gemmsmith._request import GROUPED


def grouped_matmul(
    a: Tensor | Sequence[Tensor],
    b: Tensor | Sequence[Tensor],
    offsets: Tensor | None = None,
    epilogue: Callable[..., Any] | None = None,
    *args: Any,
    bias: Tensor | Sequence[Tensor | None] | None = None,
    **options: Any,
) -> Any:
    """Computes a product for each group, and `epilogue(acc + bias, *args)` on them all, in one kernel.

    `offsets` is `[G]`, int32 or int64, on the operands' device: where each group ends. The host never reads it. On a
    GPU, offsets that fall or pass the end are clamped. On the CPU they are a `ValueError`.

    Ragged rows: `a` is `[T, K]`, `b` is `[G, K, N]`, and `acc` is `[T, N]`. Rows `offsets[g - 1]:offsets[g]` meet
    `b[g]`. `bias` is `[G, N]` or `[N]`, and `per_group` marks other such arguments. Rows past `offsets[-1]` are zero in
    every output and gradient, and are left out of reductions across rows.

    Ragged depth: `a` is `[M, T]`, `b` is `[T, N]`, and `acc` is `[G, M, N]`. Each group sums its own terms.

    Lists: `a` and `b` are lists of matrices, each pair with its own sizes, and `offsets` is None. The result is a list,
    with what `matmul` would return for each pair. `bias` is a list, `[G, N]` or `[N]`, and `out` is a list.

    See `matmul` for the epilogue and the options.
    """
    if is_list(a, b):
        run_list = _captured_list if is_dynamo_compiling() else call_list
        return run_list(*members(a, b, offsets, epilogue, args, bias, options))
    run = captured if is_dynamo_compiling() else call
    return run(GROUPED, *arguments(a, b, offsets, epilogue, args, bias), options)


def per_group(tensor: Tensor | Sequence[Any]) -> Any:
    """Marks an argument `[G, ...]` of an epilogue, which sees it as `[T, ...]`: each row holds its group's entry.

    Where the operands are lists, it may be a list too, and the epilogue of pair `g` sees `tensor[g]`.
    """
    if not isinstance(tensor, (Tensor, list, tuple)):
        raise TypeError(f"per_group takes a tensor or a list, not a value of type {type(tensor).__name__}.")
    return PerGroup(tensor)


def _captured_list(*arguments: Any) -> Any:
    from gemmsmith._compile.capture import captured_list  # imports Dynamo, which takes a second

    return captured_list(*arguments)


def arguments(
    a: Any, b: Any, offsets: Any, epilogue: Any, args: tuple[Any, ...], bias: Any
) -> tuple[tuple[Any, ...], Any, tuple[Any, ...], Any]:
    """The operands, epilogue, arguments and bias that `call` takes. What does not fit is left for it to refuse."""
    if isinstance(bias, PerGroup):
        raise TypeError("bias takes no per_group mark. Pass the tensor itself, with a row for each group.")
    if not isinstance(offsets, Tensor) or not isinstance(b, Tensor):
        return (a, b, offsets), epilogue, args, bias
    if not offsets.is_contiguous():
        offsets = offsets.contiguous()
    if b.ndim != 3 or not (callable(epilogue) or (epilogue is None and bias is not None and not args)):
        return (a, b, offsets), epilogue, args, bias
    marked, given = 0, [offsets, bias]
    for place, arg in enumerate(args):
        if isinstance(arg, PerGroup):
            marked, arg = marked | 1 << place, arg.tensor
        given.append(arg)
    return (a, b, offsets), ByGroup(epilogue, marked), tuple(given), None
