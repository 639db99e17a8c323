"""Which calls an entry serves. A call's own key is that of an entry which would serve it alone."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from gemmsmith._errors import TableError
from gemmsmith._formats import ELEMENTS
from gemmsmith._prepare import Settings, Work
from gemmsmith._problem import Problem
from gemmsmith._tables import document, fingerprint
from gemmsmith._tables.document import Json
from gemmsmith._target import Target

GROUPED_OPS = ("ragged_rows", "gathered_rows", "ragged_depth", "list")  # their one batch axis is the groups
OPS = {"pointwise": 0, "matmul": 1, "mm_plus_mm": 2, **dict.fromkeys(GROUPED_OPS, 1)}  # with their numbers of products
MODES = ("batch_invariant", "fast_math", "tf32")
NEEDED = ("op", "m", "n")
_OPERAND = dict.fromkeys(("dtype", "strides"))
_STRIDE_TYPES = {int, type(None)}


class Operand(NamedTuple):
    """`a` as `[*batch, m, k]`, or `b` as `[*batch, k, n]`."""

    dtype: str
    strides: tuple[int | None, ...]  # None is any
    format: str | None = None  # where it is codes. Packed ones are bytes, with one stride for two terms


class Key(NamedTuple):
    """A field that is None matches every call."""

    op: str
    batch: tuple[int, ...]
    m: tuple[int, int]  # the fewest and the most rows
    n: int
    k: tuple[int, ...]  # of each product
    operands: tuple[Operand, ...]
    epilogue: str | None = None
    bias: bool = False  # only calls that add a tensor to the product
    modes: tuple[str, ...] | None = None
    device: str | None = None

    @staticmethod
    def of_operands(tensors: Sequence[Tensor], settings: Settings = Settings()) -> Key:  # noqa: B008 (it is immutable)
        problem, operands = Problem.of(tensors, settings.codings), []
        op, batch = list(OPS)[len(problem.pairs)], problem.batch
        if ragged := problem.ragged:
            op, batch = "gathered_rows" if ragged.source_rows else f"ragged_{ragged.axis}", (ragged.groups,)
        for pair in problem.pairs:
            *outer, along_n, along_k = pair.b.strides
            for layout, sizes, strides, format in (
                (pair.a, (problem.m, pair.k), pair.a.strides, settings.formats[0]),
                (pair.b, (pair.k, problem.n), (*outer, along_k, along_n), settings.formats[1]),
            ):
                used = (s if size > 1 else None for size, s in zip((*batch, *sizes), strides, strict=True))
                operands.append(Operand(document.dtype_name(layout.dtype), tuple(used), document.format_name(format)))
        depths = tuple(pair.k for pair in problem.pairs)
        return Key(op, batch, (problem.m, problem.m), problem.n, depths, tuple(operands))

    @staticmethod
    def of(work: Work, device: str | None = None) -> Key:
        if work.members:  # it goes by all its rows, and by its largest member in the rest
            key, rows = Key.of(work._replace(members=()), device), sum(len(one.operands[0]) for one in work.members)
            operands = tuple(one._replace(strides=(None, *one.strides)) for one in key.operands)
            return key._replace(op="list", batch=(len(work.members),), m=(rows, rows), operands=operands)
        if work.operands:
            key = Key.of_operands(work.operands, work.settings)
        else:
            problem = Problem.without_product(work.program.nodes[0].shape)
            key = Key("pointwise", (), (problem.m, problem.m), problem.n, (), ())
        dtype = key.operands[0].dtype if key.operands else None
        program = fingerprint.from_node(work.program, work.settings.unscaled)
        natural = document.dtype_name(program.nodes[0].dtype) if work.settings.formats[0] else dtype
        return key._replace(
            epilogue=fingerprint.epilogue(program, "int32" if natural == "int8" else natural),
            bias=fingerprint.adds_tensor(program),
            modes=modes(work.settings, dtype == "float32"),
            device=device,
        )

    @property
    def sizes(self) -> tuple[object, ...]:
        """What an entry and the calls that it serves must share."""
        return self.op, self.batch, self.n, self.k

    @property
    def rank(self) -> tuple[int, ...]:
        """Of the entries that serve a call, the one with the least wins."""
        unstated = self.device is None, self.epilogue is None, not self.bias, self.modes is None
        return *unstated, self.m[1] - self.m[0], sum(one.strides.count(None) for one in self.operands)

    def differences(self, call: Key, target: Target) -> Iterator[tuple[str, object, object]]:
        """Each field that keeps this entry from serving a call, with its value here and there."""
        if not self.m[0] <= call.m[0] <= self.m[1]:
            yield "m", _rows(self.m), call.m[0]
        for field in ("op", "batch", "n", "k", "epilogue", "modes"):
            mine, theirs = getattr(self, field), getattr(call, field)
            if mine is not None and mine != theirs:
                yield field, _plain(field, mine), _plain(field, theirs)
        if self.bias and not call.bias:
            yield "bias", "one", "none"
        if not self.suits(target):
            yield "device", self.device, target.name
        for name, own, other in zip("abcd", self.operands, call.operands, strict=False):
            if own.dtype != other.dtype:
                yield f"the dtype of {name}", own.dtype, other.dtype
            elif own.format != other.format:
                yield f"the format of {name}", own.format, other.format
            if any(None not in pair and pair[0] != pair[1] for pair in zip(own.strides, other.strides, strict=False)):
                yield f"the strides of {name}", list(own.strides), list(other.strides)

    def suits(self, target: Target) -> bool:
        """Inductor names an AMD card by its architecture and features, as in `gfx942:sramecc+:xnack-`."""
        return self.device is None or target.name == self.device or target.amd_architecture == self.device.split(":")[0]

    def __str__(self) -> str:
        sizes = [*self.batch, _rows(self.m), self.n, *(["+".join(map(str, self.k))] if self.k else [])]
        layout = "".join("t" if one.strides[-2] == 1 else "n" for one in self.operands)
        words = [
            self.op,
            "x".join(map(str, sizes)),
            *dict.fromkeys(one.format or one.dtype for one in self.operands),
            layout,
        ]
        words += ["" if self.epilogue == fingerprint.PLAIN else self.epilogue or "any epilogue"]
        words += ["with a bias" * (self.bias and self.epilogue is None), *(self.modes or ())]
        return " ".join(filter(None, words)) + (f" on {self.device}" if self.device else "")

    def to_json(self) -> dict[str, Json]:
        fields = {
            "op": self.op,
            "device": self.device,
            "batch": list(self.batch) or None,
            "m": self.m[0] if self.m[0] == self.m[1] else list(self.m),
            "n": self.n,
            "k": _plain("k", self.k) if self.k else None,
            "operands": [_operand_json(one) for one in self.operands] or None,
            "epilogue": self.epilogue,
            "bias": self.bias or None,
            "modes": None if self.modes is None else list(self.modes),
        }
        return {name: value for name, value in fields.items() if value is not None}

    @staticmethod
    def from_json(fields: Mapping[str, Json]) -> Key:
        op = document.one_of("op", fields["op"], OPS)
        batch = document.wholes("batch", fields["batch"]) if "batch" in fields else ()
        if op in GROUPED_OPS and len(batch) != 1:
            raise TableError(f"batch has {len(batch)} values, and {op} takes one: the number of groups.")
        m, k = fields["m"], fields.get("k", [])
        rows = document.wholes("m", m) if isinstance(m, list) else (document.whole("m", m),) * 2
        if len(rows) != 2 or rows[0] > rows[1]:
            raise document.wrong("m", m, "a number, or the fewest and the most rows")
        depths = document.wholes("k", k) if isinstance(k, list) else (document.whole("k", k),)
        given = document.listed("operands", fields.get("operands", []))
        if len(depths) != OPS[op]:
            raise TableError(f"k has {len(depths)} values, and {op} takes {OPS[op]}.")
        if len(given) != 2 * OPS[op]:
            raise TableError(f"operands has {len(given)} values, and {op} takes {2 * OPS[op]}.")
        if not isinstance(bias := fields.get("bias", False), bool):
            raise document.wrong("bias", bias, "true or false")
        if (named := fields.get("modes")) is not None:
            named = tuple(sorted({document.one_of("modes", mode, MODES) for mode in document.listed("modes", named)}))
        return Key(
            op,
            batch,
            (rows[0], rows[1]),
            document.whole("n", fields["n"]),
            depths,
            tuple([_operand(one, len(batch) + 2) for one in given]),
            document.text("epilogue", fields.get("epilogue")),
            bias,
            named,
            document.text("device", fields.get("device")) or None,
        )


def modes(settings: Settings, is_fp32: bool) -> tuple[str, ...]:
    on = settings.batch_invariant, settings.fast_math, is_fp32 and settings.uses_tf32
    return tuple(mode for mode, is_on in zip(MODES, on, strict=True) if is_on)


def _operand_json(operand: Operand) -> Json:
    return {"dtype": operand.dtype, "strides": list(operand.strides)} | (
        {"format": operand.format} if operand.format else {}
    )


def _operand(value: Json, rank: int) -> Operand:
    if not isinstance(value, dict) or value.keys() != _OPERAND.keys():
        document.record("an operand", value, _OPERAND, (*_OPERAND, "format"))
    strides = value["strides"]
    if not isinstance(strides, list) or len(strides) != rank or not _STRIDE_TYPES.issuperset(map(type, strides)):
        raise document.wrong(
            "strides", strides, f"{rank} whole numbers or nulls: one for each batch axis, and two more"
        )
    operand = _checked(document.dtype("dtype", value["dtype"]), *strides)
    if (format := document.format("format", value.get("format"))) is None:
        return operand
    if operand.dtype != (codes := document.dtype_name(ELEMENTS[format.element].dtype)):
        raise document.wrong("dtype", operand.dtype, f"{codes}, which holds the codes of {format}")
    return operand._replace(format=document.format_name(format))


@functools.lru_cache(maxsize=4096)  # many entries share an operand
def _checked(dtype: str, *strides: int | None) -> Operand:
    return Operand(dtype, tuple(None if stride is None else document.whole("strides", stride) for stride in strides))


def _rows(m: tuple[int, int]) -> str:
    return str(m[0]) if m[0] == m[1] else f"{m[0]}..{m[1]}"


def _plain(field: str, value: Json) -> Json:
    return value if not isinstance(value, tuple) else value[0] if field == "k" and len(value) == 1 else list(value)
