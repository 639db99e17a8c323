"""Turns Dynamo's graph of a call on lists into one op. Each member is read and described as a dense call is."""

from __future__ import annotations

import functools
import itertools
import json
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gemmsmith import _dynamo, _list_call, _warn
from gemmsmith._bounded import Bounded
from gemmsmith._call import formats_key
from gemmsmith._compile import encode, lower, ops, training
from gemmsmith._compile.body import accumulator
from gemmsmith._compile.recipe import Recipe, parse
from gemmsmith._epilogue.trace import NeedsValues
from gemmsmith._list_autograd import ListStep
from gemmsmith._prepare import tf32_allowed
from gemmsmith._problem import ALIGNMENT
from gemmsmith._tables import scope


class _Part(NamedTuple):
    module: fx.GraphModule  # it takes all the inputs of the whole graph
    places: list[int]  # of its results among the whole graph's


_parts: weakref.WeakKeyDictionary[fx.GraphModule, list[_Part]] = weakref.WeakKeyDictionary()


def run(module: fx.GraphModule, inputs: Sequence[Any]) -> Sequence[Tensor]:
    if module not in _parts:
        _parts[module] = list(_split(module))
    parts = _parts[module]
    try:
        made = _together([part.module for part in parts], inputs)
    except (encode.Unwritable, lower.Untraced, NeedsValues):
        made = [lower.run(part.module, inputs) for part in parts]
    results = {
        i: result for part, own in zip(parts, made, strict=True) for i, result in zip(part.places, own, strict=True)
    }
    return [results[place] for place in sorted(results)]


def _split(module: fx.GraphModule) -> Iterator[_Part]:
    """A member has the nodes from its product up to the next one's, and any earlier ones that those read."""
    *nodes, output = module.graph.nodes
    starts = [place for place, node in enumerate(nodes) if node.target is accumulator]
    for start, end in itertools.pairwise([*starts, len(nodes)]):
        own = set(nodes[start:end])
        results = {place: node for place, node in enumerate(output.args[0]) if node in own}
        for node in reversed(nodes[:end]):
            own.update(node.all_input_nodes if node in own else ())
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in nodes:
            if node in own or node.op == "placeholder":
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in results.values()))
        yield _Part(fx.GraphModule(module, graph), list(results))


def _together(modules: Sequence[fx.GraphModule], inputs: Sequence[Any]) -> list[Sequence[Tensor]]:
    bodies = [lower.body_of(module, inputs) for module in modules]
    if unwritable := next((body.unwritable for body, _ in bodies if body.unwritable), None):
        raise unwritable
    given = [lower.arguments(body, inputs) for body, _ in bodies]
    if not _dynamo.is_stand_in(given[0].operands[0]):
        members = [
            ((one.operands[0], one.operands[1]), epilogue, (*one.tensors, *one.sizes, *one.floats), one.bias, None)
            for (_, epilogue), one in zip(bodies, given, strict=True)
        ]
        return _fresh(_list_call.call_list(members, bodies[0][0].options), [t for one in given for t in one.tensors])
    calls = [lower.described(body, one) for (body, _), one in zip(bodies, given, strict=True)]
    made: dict[int, list[Tensor]] = {}
    for op, is_trained in ((product, False), (forward, True)):
        some = {place: call for place, call in enumerate(calls) if bool(call.trained) == is_trained}
        if some:
            text = json.dumps(
                [[call.text, len(call.inputs) + len(call.numbers), len(call.sizes)] for call in some.values()]
            )
            tensors = [tensor for call in some.values() for tensor in (*call.inputs, *call.numbers)]
            tags = {tag: any(call.tags[tag] for call in some.values()) for tag in calls[0].tags}
            with torch.no_grad():
                results = iter(op(text, tensors, [size for call in some.values() for size in call.sizes], **tags))
            made |= {place: list(itertools.islice(results, _outputs(parse(call.text)))) for place, call in some.items()}
    return [call.apply(made[place]) for place, call in enumerate(calls)]


def _outputs(recipe: Recipe) -> int:
    return len(recipe.results) + (len(recipe.training.extras) if recipe.training else 0)


def _fresh(made: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    results = iter(ops.fresh(list(itertools.chain(*made)), inputs))
    return [list(itertools.islice(results, len(own))) for own in made]


Recipes = tuple[tuple[Recipe, int, int], ...]  # each with how many tensors and sizes it takes


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Recipes:
    return tuple((parse(own), tensors, sizes) for own, tensors, sizes in json.loads(text))


def _each(recipes: Recipes, tensors: list[Tensor], sizes: list[int]) -> list[tuple[Recipe, list[Tensor], list[int]]]:
    left, other = iter(tensors), iter(sizes)
    return [(one, list(itertools.islice(left, t)), list(itertools.islice(other, s))) for one, t, s in recipes]


def _product(recipes: Recipes, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    members = []
    for recipe, *given in _each(recipes, tensors, sizes):
        (a, b), args, bias = recipe.unpack(*given)  # type: ignore[arg-type]
        members.append(((a, b), recipe.epilogue, args, bias, None))
    return ops.fresh(list(itertools.chain(*_list_call.call_list(members, recipes[0][0].options))), tensors)


def _fake_product(recipes: Recipes, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    return [result for one in _each(recipes, tensors, sizes) for result in ops.fake_run(*one)[0]]


class _Ready(NamedTuple):
    step: ListStep
    constants: Sequence[Sequence[Tensor]]
    notice: _warn.Notice | None


_forwards: Bounded[_Ready] = Bounded()


def _forward(recipes: Recipes, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """Returns what each member's own forward op would. The backward is each one's own op."""
    each = _each(recipes, tensors, sizes)
    inputs = [own[: len(own) - len(recipe.floats)] for recipe, own, _ in each]
    numbers = [training.numbers_key(one, own[len(read) :], s) for (one, own, s), read in zip(each, inputs, strict=True)]
    layouts = [(t.stride(), t.device, t.data_ptr() % ALIGNMENT) for own in inputs for t in own]
    key = scope.stamp, tf32_allowed(), *numbers, *layouts, *formats_key(tensors)

    def prepare() -> _Ready:
        members = [training.prepare(*one, alone=False) for one in each]
        for own, (ready, _, _) in zip(numbers, members, strict=True):
            training.backwards.remember(own, ready)
        works = [work for _, work, _ in members]
        step = _list_call.step([ready.step for ready, _, _ in members], works, members[0][2])
        unfused = step.runner.unfused and _list_call.unfused_of(works)
        return _Ready(step, [ready.constants for ready, _, _ in members], _warn.Notice(unfused) if unfused else None)

    if (ready := _forwards.get(key)) is None:
        is_kept = _list_call.is_settled(recipes[0][0].options.get("tuned", False), tensors[0].device)
        ready = scope.remembered(_forwards, key, prepare) if is_kept else prepare()
    if ready.notice:
        ready.notice.give()
    given = [tensor for own, constants in zip(inputs, ready.constants, strict=True) for tensor in (*own, *constants)]
    return ops.fresh(list(itertools.chain(*ready.step.each_forward(given))), tensors)


def _fake_forward(recipes: Recipes, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    return [result for one in _each(recipes, tensors, sizes) for result in training.fake_forward(*one)]


product = ops.define("list_product", _product, _fake_product, _parse)
forward = ops.define("list_product_forward", _forward, _fake_forward, _parse)
