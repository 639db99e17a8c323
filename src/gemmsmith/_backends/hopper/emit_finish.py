"""Writes the second kernel of a reduction that spans tiles, with whatever arithmetic follows the reduction."""

from __future__ import annotations

from gemmsmith._backends.hopper.addresses import Addresses
from gemmsmith._backends.hopper.arguments import Arguments, Run
from gemmsmith._backends.hopper.emit_epilogue import indent
from gemmsmith._backends.hopper.expression import STORAGE, statements
from gemmsmith._backends.hopper.partials import Buffer
from gemmsmith._backends.hopper.source import Source, assemble
from gemmsmith._backends.hopper.task import Task
from gemmsmith._epilogue.columns import Piece
from gemmsmith._epilogue.elements import Load, Reduced
from gemmsmith._epilogue.index import Index, dot, ravel
from gemmsmith._epilogue.scalar import Value, walk
from gemmsmith._ir import Number

NAME = "gemmsmith_finish"
THREADS = 512
CHUNKS_EACH = 8  # as many loads as a thread keeps in flight
LEAST_WIDTH = 8  # fp32 results in a 32-byte sector
MAX_CHUNKS = 2**32 - THREADS  # a `Folder` counts in 32 bits, and each thread steps past the last


def emit_finish(task: Task, buffers: dict[int, Buffer], tensors: int) -> Source:
    """Each final piece takes its own range of blocks. It is given the same `tensors` as the first kernel."""
    if (chunks := max((buffer.chunks for buffer in buffers.values()), default=0)) > MAX_CHUNKS:
        raise ValueError(
            f"A reduction of this product has {chunks} partial results, and a kernel can count {MAX_CHUNKS}. "
            "Compute it in parts."
        )
    arguments = Arguments(tensors, (), [])
    addresses, blocks, body = Addresses(task, arguments), 0, []
    argument, block = ("List<Params> list", "block") if task.member else ("Params p", "blockIdx.x")
    if task.member:
        body += ["const Run run = list.runs[list.run_of(blockIdx.x)];", "const u32 block = blockIdx.x - run.shift;"]
        body += ["const Params& p = list.members[run.member];"]
    for piece in task.plan.finals:
        width = _width(piece, buffers, task.batch_invariant)
        start, blocks = blocks, blocks + -(-piece.count // width)
        lines = [
            f"const Folder folder{{{arguments.count(width)}}};",
            f"const u64 mine = u64({block} - {arguments.count(start)}) * folder.width + folder.x_in_block;",
            f"const u64 x = min(mine, u64({arguments.distance(piece.count - 1)}));",
            *_piece(piece, task, buffers, addresses),
            "return;",
        ]
        body += [f"if ({block} < {arguments.count(blocks)}) {{", *indent(lines), "}"]
    entry = [
        f'extern "C" __global__ __launch_bounds__({THREADS})',
        f"void {NAME}(const __grid_constant__ {argument}) {{",
        *indent(["await_previous_kernel();", "admit_next_kernel();", *body]),
        "}",
    ]
    headers = "types math ptx address combiners finish" + " list" * bool(task.member)
    texts = assemble([{"THREADS": THREADS}], headers, [*arguments.declaration(), "", *entry])
    return Source(NAME, *texts, arguments, {}, blocks, THREADS, 1, 8 * THREADS, (Run(0, blocks),))


def _width(piece: Piece, buffers: dict[int, Buffer], batch_invariant: bool) -> int:
    """The results that a block takes. It decides how many threads share a sum, and so the order of its terms."""
    sources = (value.source for value in walk([piece.value]))
    chunks = max((buffers[source.node].chunks for source in sources if isinstance(source, Reduced)), default=1)
    shares = 1 << (-(-chunks // CHUNKS_EACH) - 1).bit_length()
    least = LEAST_WIDTH if batch_invariant else min(LEAST_WIDTH, 1 << (piece.count - 1).bit_length())
    return max(THREADS // shares, least)


def _piece(piece: Piece, task: Task, buffers: dict[int, Buffer], addresses: Addresses) -> list[str]:
    arguments, layout = addresses.arguments, task.layouts[piece.node]

    def along(address: Index) -> str:
        return addresses.digits("x", address.terms, piece.count)

    def spell(leaf: Value) -> str:
        source = leaf.source
        if isinstance(source, Number):
            return arguments.number(source)
        if isinstance(source, Load):
            row = addresses.row(source.node, source.address, source.lookup, source.groups)
            return f"widen(*({row}{along(source.address)}))"
        assert isinstance(source, Reduced)
        buffer, key = buffers[source.node], ravel(source.position, task.plan.program.nodes[source.node].shape)
        element = STORAGE[buffer.dtype]
        start = addresses.scratch(list(buffers).index(source.node), element)
        first = f"{start} + {arguments.distance(key.offset)}{along(key)}"
        sizes = f"{arguments.distance(buffer.size)}, {arguments.count(buffer.chunks)}"
        return f"folder.fold<{buffer.combiner}<{element}>>({first}, {sizes})"

    lines, (result,) = statements([piece.value], spell, [layout.dtype], task.fast_math)
    address = dot(piece.position, layout.strides)
    target = f"*({addresses.start(piece.node, address.offset)}{along(address)})"
    return [*lines, f"if (folder.share == 0 && x == mine) {target} = narrow<{STORAGE[layout.dtype]}>({result});"]
