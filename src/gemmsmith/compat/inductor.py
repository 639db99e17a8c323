"""Converts between TorchInductor's lookup table and a `gemmsmith.Table`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import Any

from gemmsmith import _target
from gemmsmith._backends.hopper.config import CHOICES as _HOPPER_CHOICES
from gemmsmith._errors import TableError
from gemmsmith._tables import document
from gemmsmith._tables.document import File, Json
from gemmsmith._tables.key import Key
from gemmsmith._tables.table import FOREIGN, Config, Entry, Table
from gemmsmith.compat import _inductor_keys as _keys

__all__ = ["export_table", "import_table"]

# Each Triton template, and whether it is persistent.
_TRITON = {
    **{f"triton::{name}": False for name in ("mm", "bmm", "mm_plus_mm")},
    **{
        f"triton::{name}": True for name in ("mm_persistent", "mm_persistent_tma", "blackwell_ws_persistent_device_tma")
    },
    **{f"triton::scaled_mm_device_tma_{where}_scaling": True for where in ("epilogue", "main_loop")},
}
_TORCH = (
    *(f"aten::{form.aten}" for form in _keys.FORMS.values()),
    "aten::bias_addmm",
    "contiguous_mm",
    "contiguous_addmm",
)
_FIELDS = {
    "BLOCK_M": "block_m",
    "BLOCK_N": "block_n",
    "BLOCK_K": "block_k",
    "num_stages": "stages",
    "num_warps": "warps",
}


def import_table(dict_or_path: Mapping[str, Any] | File) -> Table:
    """Reads Inductor's table, from a dict or a JSON file. An entry serves its operands with any epilogue that fits.

    `triton::` templates become configs of the Triton back end, `decompose_k` a `split_k`, and `aten::` and
    `contiguous_` ones the torch back end. Other templates are never used. Each config keeps its original, for export.
    """
    name = os.fspath(dict_or_path) if isinstance(dict_or_path, str | os.PathLike) else "the Inductor table"
    entries = []
    with document.within(name), document.uncollected():
        given = document.read(name) if isinstance(dict_or_path, str | os.PathLike) else dict_or_path
        if not isinstance(given, Mapping):
            raise document.wrong("it", given, "a dict from keys to lists of configs")
        if given.get("format") == "gemmsmith table":
            raise TableError("it is one of gemmsmith's own tables. Read it with Table.load.")
        for text, configs in given.items():
            with document.within(f"entry {str(text)[:500]!r}"):
                key, made = _keys.parse(text), []
                for place, config in enumerate(document.listed("its value", configs)):
                    with document.within(f"configs[{place}]"):
                        made.append(_imported(config))
            entries.append(Entry(key, tuple(made), inductor=text))
    return Table._of(entries, name=name)


def export_table(table: Table | File) -> dict[str, list[dict[str, Any]]]:
    """A dict for `torch._inductor.config.lookup_table.table`. One warning lists all that Inductor cannot express."""
    if not isinstance(table, Table | str | os.PathLike):
        raise TypeError(f"table must be a Table or a path, not a value of type {type(table).__name__}.")
    exported: dict[str, list[dict[str, Any]]] = {}
    left_out = []
    for place, entry in enumerate(table if isinstance(table, Table) else Table.load(table)):
        origin = _origin(entry)
        if origin and not entry.configs:
            exported.setdefault(origin, [])
        for config in entry.configs:
            try:
                text = origin or _keys.spell(entry.key, for_aten=config.backend == "torch")
                kept = _as_imported(config, entry.key) if origin else None
                made = kept or _exported(config, entry.key, _keys.op_of(text))
            except ValueError as error:
                left_out.append(f"entries[{place}] ({entry.key}), {config}: {str(error).rstrip('.')}.")
            else:
                exported.setdefault(text, []).append(made)
    if left_out:
        warnings.warn("\n  ".join(["These configs are left out of the Inductor table:", *left_out]), stacklevel=2)
    return exported


def _imported(config: Json) -> Config:
    config = document.flat("it", config)
    if "template_id" not in config:
        raise TableError("it lacks the field 'template_id'.")
    if not isinstance(template := config["template_id"], str):
        raise document.wrong("template_id", template, "text")
    backend: str | None = "torch" if template in _TORCH else FOREIGN
    fields: dict[str, Any] = {}
    if template in _TRITON:
        fields = {ours: document.whole(theirs, config[theirs]) for theirs, ours in _FIELDS.items() if theirs in config}
        backend, fields = "triton", {**fields, "split_k": 1, "persistent": _TRITON[template]}
    elif template == "decompose_k":
        fields = {"split_k": document.whole("k_split", config.get("k_split"), 1)}
        backend = None if fields["split_k"] in _HOPPER_CHOICES["split_k"][0] else "triton"
    return Config.of(backend, fields)._replace(inductor=config)


def _origin(entry: Entry) -> str | None:
    """The key that an entry was imported from, unless it has been edited since."""
    try:
        return entry.inductor if entry.inductor and _keys.parse(entry.inductor) == entry.key else None
    except TableError:
        return None


def _as_imported(config: Config, key: Key) -> dict[str, Any] | None:
    """The original, with any edits to its tile. It holds only under its own key, on which `EVEN_K` and more depend."""
    if config.inductor is None:
        return None
    if (original := _imported(config.inductor))[:2] == config[:2]:
        return dict(config.inductor)
    fields = dict(config.fields)
    others = [[pair for pair in one.fields if pair[0] not in _FIELDS.values()] for one in (original, config)]
    if not (config.inductor["template_id"] in _TRITON and config.backend == "triton" and others[0] == others[1]):
        return None
    return {name: one for name, one in config.inductor.items() if name not in (*_FIELDS, "EVEN_K")} | _tile(fields, key)


def _tile(fields: Mapping[str, Any], key: Key) -> dict[str, Any]:
    made = {theirs: fields[ours] for theirs, ours in _FIELDS.items() if ours in fields}
    if "block_k" in fields:
        made["EVEN_K"] = fields["block_k"] > 0 and all(k % fields["block_k"] == 0 for k in key.k)
    return made


def _exported(config: Config, key: Key, op: str) -> dict[str, Any]:
    fields = dict(config.fields)
    if config.backend == "torch":
        return {"template_id": f"aten::{_keys.FORMS[op].aten}"}
    if config.backend == "hopper":
        raise ValueError("Inductor has no template like the Hopper back end")
    if (split := fields.get("split_k", 1)) > 1:
        if op != "mm" or key.k[0] % split:
            raise ValueError("decompose_k takes only a plain mm whose K it divides")
        return {"template_id": "decompose_k", "k_split": split}
    if config.backend != "triton" or not fields.keys() >= set(_FIELDS.values()):
        raise ValueError(f"Inductor's templates need the Triton back end with all of {', '.join(_FIELDS.values())}")
    if (
        key.operands[1].format
        and (format := document.format("format", key.operands[1].format))
        and format.block[1] != -1
    ):
        raise ValueError("Inductor's plain template takes no blocks of scales")
    # No ALLOW_TF32: Inductor passes that to the template itself, and a second one is a TypeError.
    made = {
        "template_id": "triton::" + {"bmm": "bmm", "baddbmm": "bmm", "mm_plus_mm": "mm_plus_mm"}.get(op, "mm"),
        **_tile(fields, key),
        "GROUP_M": 8,
        "USE_FAST_ACCUM": op == "scaled_mm" and "fast_math" in (key.modes or ()),
        "ACC_TYPE": "tl.int32" if op == "int_mm" else "tl.float32",
    }
    # Inductor's persistent template must be told the card's size. Elsewhere the same tile runs in the plain one.
    card = next((one for one in _target.TARGETS.values() if one.name == key.device and one.is_hopper), None)
    if fields.get("persistent") and card and op in ("mm", "addmm"):
        a, b = (one.strides[-1] == 1 for one in key.operands)
        made |= {"template_id": "triton::mm_persistent_tma", "A_ROW_MAJOR": a, "B_ROW_MAJOR": b}
        made |= {"NUM_SMS": card.multiprocessors, "TMA_SIZE": 128, "TMA_EXPERIMENTAL_API": False}
    return made
