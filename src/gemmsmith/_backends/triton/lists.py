"""Chooses one config for the members of a list, and joins their kernels.

A block finds its member, selects that member's arguments, and runs the body of a dense kernel. Members whose bodies
differ, as a lone row's may, take different branches of the same kernel.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gemmsmith._backends.triton import choose
from gemmsmith._backends.triton.config import Config
from gemmsmith._backends.triton.emit import emit
from gemmsmith._backends.triton.parameters import Parameter, Parameters, Pointer
from gemmsmith._backends.triton.rank import rank
from gemmsmith._backends.triton.source import Source, assemble, indent
from gemmsmith._backends.triton.task import Task
from gemmsmith._ir import Number

PARAMETER_BYTES = 4096 - 256  # what every card takes, less what Triton adds
CAPACITIES = (4, 8)  # and the most that fit. Each argument costs the host time, and each capacity is a kernel
MOST_MEMBERS = 32  # in one branch: compiling takes longer with each


class _Member(NamedTuple):
    place: int
    source: Source
    tensors: int  # how many it has


class _Branch(NamedTuple):
    members: Sequence[_Member]
    capacity: int


def choose_all(tasks: Mapping[int, Task], pinned: Mapping[str, Any]) -> dict[int, choose.Choice]:
    """By each member's place in the list. Of those that share a config, the first has the kernels of all."""
    kinds: dict[Hashable, dict[int, Task]] = defaultdict(dict)
    for place, task in tasks.items():
        kinds[task.path, task.strips, task.least_slots, task.least_rows, task.is_uneven][place] = task
    choices = {}
    for kind in kinds.values():
        first, *_ = members = list(kind.values())
        choice = choose.among(tuple(rank(first, pinned, members)), first, pinned, functools.partial(_write, kind))
        for place, task in kind.items():
            choices[place] = replace(choice, task=task, scratch=emit(task, choice.config)[1])
            choice = replace(choice, kernels=())
    return choices


def _write(tasks: Mapping[int, Task], config: Config) -> tuple[list[Source], tuple[int, ...]]:
    """The products' kernels, and then those that finish reductions. Blocks start in order, so long sums come first."""
    turns: dict[int, list[_Member]] = defaultdict(list)
    for place, task in sorted(tasks.items(), key=lambda entry: -entry[1].problem.pairs[0].k):
        sources, scratch = emit(task, config)
        for turn, source in enumerate(sources):
            turns[turn].append(_Member(place, source, task.problem.operands + len(task.layouts) + len(scratch)))
    return [_joined(launch, task) for members in turns.values() for launch in _launches(members)], ()


def _launches(members: Sequence[_Member]) -> Iterator[list[_Branch]]:
    equal: dict[tuple[str, ...], list[_Member]] = defaultdict(list)
    for member in members:
        equal[member.source.body + tuple(one.name + one.type for one in member.source.parameters)].append(member)
    launch: list[_Branch] = []
    room = PARAMETER_BYTES
    for _, some in sorted(equal.items()):
        # Padding may take four bytes after each that has four.
        each = 8 * (1 + len(some[0].source.parameters))
        most = max(min(PARAMETER_BYTES // each, MOST_MEMBERS), 1)
        capacity = int(min(next(size for size in (*CAPACITIES, math.inf) if size >= len(some)), most))
        for start in range(0, len(some), capacity):
            if launch and capacity * each > room:
                yield launch
                launch, room = [], PARAMETER_BYTES
            launch.append(_Branch(some[start : start + capacity], capacity))
            room -= capacity * each
    yield launch


def _joined(branches: Sequence[_Branch], task: Task) -> Source:
    everyone = [member for branch in branches for member in branch.members]
    starts = list(itertools.accumulate((member.tensors for member in everyone), initial=0))
    parameters, body, blocks, slot, number = Parameters(), [], 0, 0, -1
    for members, capacity in branches:
        own = [member.source.parameters for member in members]
        multiples = [math.gcd(*(one.multiple for one in column)) for column in zip(*own, strict=True)]
        lines = []
        for turn in range(capacity):
            number += turn < len(members)  # a spare slot has the last member's arguments, and no blocks
            source = everyone[number].source
            given = [_moved(one, slot, starts[number], number, len(everyone)) for one in source.parameters]
            parameters.listed |= {one.name: replace(one, multiple=m) for one, m in zip(given, multiples, strict=True)}
            first = parameters.integer(f"m{slot}_block", blocks)
            chosen = [("block", f"tl.program_id(0) - {first}")]
            chosen += [(plain.name, one.name) for plain, one in zip(own[0], given, strict=True)]
            lines += [f"reached = tl.program_id(0) >= {first}"] * bool(turn)
            lines += [f"{name} = {f'tl.where(reached, {text}, {name})' if turn else text}" for name, text in chosen]
            blocks, slot = blocks + source.grid[0] * (turn < len(members)), slot + 1
        lines += members[0].source.body
        if len(branches) > 1:  # not `elif`, after which Triton would want one type for each name that both sides set
            start, end = f"m{slot - capacity}_block", parameters.integer(f"m{slot - 1}_end", blocks)
            lines = [f"if (tl.program_id(0) >= {start}) & (tl.program_id(0) < {end}):", *indent(lines)]
        body += lines
    constants = {name.upper(): source.config[name] for name in ("block_m", "block_n", "block_k") if source.config}
    name = f"{source.name}_list"
    text, own_text = assemble(name, constants, parameters, body, task.target)
    return replace(
        source,
        name=name,
        text=text,
        own_text=own_text,
        parameters=tuple(parameters.listed.values()),
        grid=(blocks, 1),
        contracts=all(member.source.contracts for member in everyone),
        body=(),
        members=tuple(member.place for member in everyone),
    )


def _moved(parameter: Parameter, slot: int, first_tensor: int, number: int, members: int) -> Parameter:
    """A member's parameter as one of the launch's, whose tensors are each member's in turn, and numbers interleaved."""
    value = parameter.value
    if isinstance(value, Pointer):
        value = replace(value, tensor=first_tensor + value.tensor)
    elif isinstance(value, Number):
        value = replace(value, slot=value.slot * members + number)
    return replace(parameter, name=f"m{slot}_{parameter.name}", value=value)
