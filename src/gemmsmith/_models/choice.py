"""Which of a model's modules are layers, which of those can be quantized, and which are left alone by default."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from gemmsmith._formats import FLOATS
from gemmsmith._models import layers
from gemmsmith._quantized.tensor import QuantizedTensor

Filter = Callable[[str, nn.Module], bool]
_TASK_HEADS = ("classifier", "pre_classifier", "score", "qa_outputs")  # as transformers names them
_GATES = ("gate", "shared_expert_gate")


class Choice(NamedTuple):
    name: str
    module: nn.Module
    skipped: str | None
    sharers: tuple[str, ...]  # the other modules that hold its weight


def choose(model: nn.Module, filter: Filter | None) -> list[Choice]:
    holders: dict[int, list[str]] = defaultdict(list)
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            holders[id(parameter)].append(name)
    chosen = []
    for name, module in model.named_modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        sharers = tuple(other for other in holders.get(id(weight), ()) if other != name)
        if layers.is_dense(module) or layers.fits_moe(module):
            skipped = _role(model, name, sharers)
            if filter is not None:
                skipped = None if filter(name, module) else skipped or "left out by the filter"
            chosen.append(Choice(name, module, _obstacle(module) or skipped, sharers))
        elif weight is not None and is_router(model, name):
            chosen.append(Choice(name, module, "router", sharers))
        elif "Expert" in type(module).__name__ and any(p.ndim == 3 for p in module.parameters(recurse=False)):
            chosen.append(Choice(name, module, "gemmsmith.moe cannot run these experts", sharers))
    return chosen


def parent_of(model: nn.Module, name: str) -> Any:
    return model.get_submodule(name.rpartition(".")[0])


def is_router(model: nn.Module, name: str) -> bool:
    """A router may be a layer, or hold one."""
    for each in (name, name.rpartition(".")[0]):
        word = each.rpartition(".")[2]
        if word == "router" or type(model.get_submodule(each)).__name__.endswith("Router"):
            return True
        if word in _GATES and hasattr(parent_of(model, each), "experts"):
            return True
    return False


def _role(model: Any, name: str, sharers: tuple[str, ...]) -> str | None:
    """What makes a layer too sensitive to quantize unasked."""
    words = name.removesuffix(".base_layer").split(".")
    if hasattr(model, "get_output_embeddings") and model.get_output_embeddings() is model.get_submodule(name):
        return "output head"
    owners = (model.get_submodule(".".join(words[:at])) for at, word in enumerate(words) if word in _TASK_HEADS)
    if any(hasattr(owner, "get_output_embeddings") for owner in owners):
        return "output head"
    if words[-1] == "lm_head" or any(isinstance(model.get_submodule(other), nn.Embedding) for other in sharers):
        return "output head"
    if any(word.startswith("lora_") or word == "modules_to_save" for word in words):
        return "adapter"
    return "router" if is_router(model, name) else None


def _obstacle(module: nn.Module) -> str | None:
    own = dict(module.named_parameters(recurse=False))
    for name in layers.weight_names(module):
        if name not in own:
            return "its weight is computed, not stored"
        weight = own[name]
        if isinstance(weight, QuantizedTensor):
            return "already quantized"
        if type(weight) is not nn.Parameter:
            return f"its weight is a {type(weight).__name__}"
        if weight.is_meta or not weight.numel():
            return "its weight has no values"
        if weight.dtype not in FLOATS:
            return f"its weight is {weight.dtype}"
    return None
