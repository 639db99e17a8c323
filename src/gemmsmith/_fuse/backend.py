"""What `torch.compile(model, backend="gemmsmith")` calls: Inductor, with our pass."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from gemmsmith import _dynamo
from gemmsmith._fuse.choose import Policy, fuse
from gemmsmith._target import TARGETS

inductor = _dynamo.inductor()
HOOK = "post_grad_custom_pre_pass"


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Any:
    """Our options are `report`, `target` and `always`. The others, and `mode`, are Inductor's."""
    given = {name.replace("-", "_"): setting for name, setting in (options or {}).items()}
    report, always, target = given.pop("report", False), given.pop("always", False), given.pop("target", None)
    for name, setting in (("report", report), ("always", always)):
        if not isinstance(setting, bool):
            raise TypeError(f"The option {name} must be True or False, not {setting!r}.")
    if target is not None and target not in list(TARGETS):
        raise ValueError(f"target={target!r} is not known. The targets are {', '.join(TARGETS)}.")
    if given and (unknown := sorted(given.keys() - inductor.config.get_config_copy().keys())):
        raise TypeError(f"There is no option {unknown[0]!r}. The options are report, target, always, and Inductor's.")
    patches = {**(inductor.modes(mode) if mode else {}), **given}
    policy = Policy(target, always, patches.get("triton.cudagraphs", inductor.config.triton.cudagraphs))
    patches[HOOK] = Fusion(policy, report, patches.get(HOOK, getattr(inductor.config, HOOK)))
    return inductor.compile(module, inputs, config_patches=patches)


class Fusion(inductor.Pass):  # type: ignore[name-defined, misc]
    """`earlier` is what the user had put in this place: a pass, a list of them, or None."""

    def __init__(self, policy: Policy, report: bool, earlier: Any) -> None:
        self.policy, self.report = policy, report
        self.earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier] if earlier else []

    def __call__(self, graph: fx.Graph) -> None:
        for other in self.earlier:
            other(graph)
        if inductor.config.pattern_matcher:
            inductor.tidy(graph)  # as it is about to: a copy that Inductor drops is no traffic to save
        report = fuse(graph, self.policy)
        if self.report and report:
            print(report)

    def uuid(self) -> Any:
        """Part of the key of Inductor's cache. None keeps a graph out of it, since a hit would report nothing."""
        others = [other.uuid() if isinstance(other, inductor.Pass) else None for other in self.earlier]
        return None if self.report or None in others else (_source_hash(), repr(self.policy), *others)


@functools.cache
def _source_hash() -> str:
    """The planner and the cost models bear on what the pass does, so this covers the package."""
    files = sorted(path for kind in ("*.py", "*.json") for path in Path(__file__).parent.parent.rglob(kind))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
