"""Writes the last kernel of a reduction that spans tiles, with whatever arithmetic follows the reduction."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith._backends.partials import Buffer
from gemmsmith._backends.triton.addresses import Addresses, Grid
from gemmsmith._backends.triton.blocks import Blocks, identity
from gemmsmith._backends.triton.expression import Statements
from gemmsmith._backends.triton.parameters import LARGEST_INT32, Parameters
from gemmsmith._backends.triton.source import Source, assemble, indent
from gemmsmith._backends.triton.task import Task
from gemmsmith._epilogue.columns import Piece
from gemmsmith._epilogue.elements import Load, Reduced
from gemmsmith._epilogue.index import dot, ravel
from gemmsmith._epilogue.scalar import Value, accuracies, walk
from gemmsmith._ir import Number

NAME = "gemmsmith_finish"
WARPS = 8
ELEMENTS = 1024  # that a block loads at once


def emit_finish(task: Task, buffers: dict[int, Buffer]) -> Source:
    """Each final piece takes its own range of blocks."""
    parameters = Parameters()
    addresses, blocks, body, contracts = Addresses(task, parameters), 0, [], not task.batch_invariant
    for piece in task.plan.finals:
        shares = _shares(piece, buffers)
        start, blocks = blocks, blocks + -(-piece.count // (ELEMENTS // shares))
        block = f"{task.block} - {addresses.size(start)}"
        statements = _piece(piece, block, shares, buffers, addresses)
        body += [f"{'elif' if start else 'if'} {task.block} < {addresses.size(blocks)}:", *indent(statements.lines)]
        contracts &= statements.contracts
    texts = assemble(NAME, {}, parameters, body, task.target)
    return Source(NAME, *texts, tuple(parameters.listed.values()), {}, (blocks, 1), WARPS, 1, contracts, tuple(body))


def _shares(piece: Piece, buffers: dict[int, Buffer]) -> int:
    """How many of an element's partial results are loaded at once. Few values, as the chunks may follow the rows."""
    sources = (value.source for value in walk([piece.value]))
    chunks = max((buffers[source.node].chunks for source in sources if isinstance(source, Reduced)), default=1)
    return 32 if chunks <= 2048 else ELEMENTS


def _piece(piece: Piece, block: str, shares: int, buffers: dict[int, Buffer], addresses: Addresses) -> Statements:
    task, parameters, layout = addresses.task, addresses.parameters, addresses.task.layouts[piece.node]

    def given(leaf: Value, _: Sequence[str]) -> str:
        source = leaf.source
        if isinstance(source, Number):
            return parameters.number(source)
        if isinstance(source, Load):
            return addresses.read(source, grid, statements)
        assert isinstance(source, Reduced)
        buffer, key = buffers[source.node], ravel(source.position, task.plan.program.nodes[source.node].shape)
        pointer = addresses.scratch(list(buffers).index(source.node), buffer.dtype, key.offset)
        first = " + ".join(
            [parameters.pointer(parameters.fresh("partials"), pointer, None), *addresses.offsets(key, grid)]
        )
        stride = addresses.stride(buffer.size, wide=buffer.size * buffer.chunks > LARGEST_INT32)
        chunks = f"{stride}, {addresses.size(buffer.chunks)}, {identity(buffer.combiner, buffer.dtype)}, {shares}"
        merged = statements.let(f'merge_chunks({first}, {exist}, {chunks}, "{buffer.combiner}")')
        blocks = Blocks.of((shares, width), (shares, 1), buffer.combiner, task.batch_invariant)
        return f"tl.reshape({blocks.fold(merged)}, (1, {width}))"

    statements = Statements(accuracies([piece.value], [layout.dtype], task.fast_math), given, parameters.fresh)
    width, wide = ELEMENTS // shares, ".to(tl.int64)" * (piece.count + ELEMENTS > LARGEST_INT32)
    x = statements.let(f"({block}){wide} * {width} + tl.arange(0, {width})[None, :]", "columns")
    exist = statements.let(f"{x} < {addresses.size(piece.count)}", "exist")
    grid = Grid("", "", x, exist, piece.count, fixed=False, is_tile=False)
    value = statements.stored(piece.value, layout.dtype)
    statements.lines.append(
        f"store({addresses.element(piece.node, dot(piece.position, layout.strides), grid)}, {value}, {exist})"
    )
    return statements
