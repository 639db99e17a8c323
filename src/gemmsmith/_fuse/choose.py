"""Decides, for each product of a graph, which region to fuse, if any, and says why."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from torch import fx

from gemmsmith import _dynamo, _target
from gemmsmith._backends.hopper.choose import choose
from gemmsmith._backends.hopper.task import Task
from gemmsmith._compile.encode import line_of
from gemmsmith._fuse import siblings
from gemmsmith._fuse.estimate import DOUBT, MARGIN, Call, judge, times
from gemmsmith._fuse.flow import CAST, CLONE, Flow, Kind, Node, shape, value
from gemmsmith._fuse.regions import PRODUCTS, Grower, Product, Region, joined, meet, obstacle, paired
from gemmsmith._fuse.written import Written, substitute, write
from gemmsmith._prepare import tf32_allowed

COMPILERS = 4  # threads


@dataclass(frozen=True)
class Policy:
    target: str | None = None  # in place of the tensors' device
    always: bool = False  # whatever saves traffic is fused, with no regard to time
    graphed: bool = False  # CUDA graphs hide the host's time


@dataclass(frozen=True)
class Decision:
    product: Product
    written: Written | None  # None if it is left to Inductor
    why: str
    gain: float = 0.0
    task: Task | None = None  # on Hopper
    microseconds: float = 0.0

    def __str__(self) -> str:
        product, line = self.product, line_of(self.product.last)
        (*rows, columns), count = map(str, shape(product.last)), len(product.roots)
        depths = "+".join(str(shape(a)[-1]) for a, _ in product.pairs[count - 1 :])
        head = " x ".join([*rows, "+".join([columns] * count), depths]) + (f" at {line}" if line else "")
        if self.written is None:
            return f"left  {head}: {self.why}"
        region = self.written.region
        steps = (node for node in (*region.inlined, *region.grown) if str(node.target) != CAST)
        kind = [self.written.signature.name] * (len(product.nodes) > 1)
        names = kind + ["bias"] * bool(product.biases) + [*map(_name, steps)]
        names = names or ["a cast" if region.grown else "the product alone"]
        traffic = f"{len(region.captures)} in, {len(region.outputs)} out"
        return f"fused {head}: {', '.join(names)} ({traffic}); {self.why}"


def fuse(graph: fx.Graph, policy: Policy) -> str:
    """Rewrites the graph, and returns a report with a line for each product."""
    return "\n".join(filter(None, [_fuse_regions(graph, policy), *_list_siblings(graph, policy)]))


def _list_siblings(graph: fx.Graph, policy: Policy) -> Iterator[str]:
    for family in siblings.families(graph):
        target = _target_of(family[0].node.all_input_nodes[0], policy)
        if policy.always or target.name == "cpu" or siblings.gain(family, target) > 0:
            yield siblings.substitute(graph, family)


def _target_of(node: Node, policy: Policy) -> _target.Target:
    return _target.TARGETS[policy.target] if policy.target else _target.of_device(value(node).device)


def _fuse_regions(graph: fx.Graph, policy: Policy) -> str:
    if not any(node.target in PRODUCTS for node in graph.nodes):
        return ""
    flow = Flow(graph)
    decisions = list(_Chooser(flow, policy).decisions())
    if policy.target is None:
        _compile_ahead(decision.task for decision in decisions)
    lines = [f"  {one}" for one in sorted(decisions, key=lambda one: flow.place[one.product.last])]
    taken = [bool(one.written) for one in decisions for _ in one.product.nodes]
    # The last first: a region's inputs must still be in the graph when it is replaced.
    chosen = [decision.written for decision in reversed(decisions) if decision.written]
    spent = set[Node]()
    for written in chosen:
        substitute(graph, written)
        spent.update(written.nodes, written.region.own, written.region.product.nodes)
    if chosen:
        _dynamo.inductor().sort(graph)
        for node in reversed(graph.nodes):
            if not node.users and (node in spent or flow.kind.get(node) in (Kind.VIEW, Kind.POINTWISE)):
                graph.erase_node(node)
    return "\n".join([f"gemmsmith took {sum(taken)} of this graph's {len(taken)} products:", *lines])


def _compile_ahead(tasks: Iterable[Task | None]) -> None:
    """Fills the kernel cache while Inductor works. An error is raised again by the call that needs the kernel."""
    pool = ThreadPoolExecutor(COMPILERS)
    for task in {id(task): task for task in tasks if task}.values():
        pool.submit(choose, task, {})
    pool.shutdown(wait=False)


class _Chooser:
    def __init__(self, flow: Flow, policy: Policy) -> None:
        self.flow, self.policy, self.taken = flow, policy, set[Node]()

    def decisions(self) -> Iterator[Decision]:
        """By stage, so that each region knows which of its inputs the others store."""
        flow = self.flow
        for node in sorted((node for node in flow.place if node.target in PRODUCTS), key=flow.stage.__getitem__):
            if node in self.taken:  # joined with an earlier one
                continue
            if why := obstacle(flow, node):
                yield Decision(Product((node,), node), None, why)
                continue
            pair = paired(flow, node)
            if pair and pair.last is not node:
                continue
            found = [self.decide(Product((one,), one)) for one in (pair.nodes if pair else [node])]
            if pair and (both := self.decide(pair)).written and both.gain >= sum(one.gain for one in found):
                found = [both]
            if not pair and (twins := joined(flow, node)) and twins.last not in self.taken:
                found = [self.join(twins, *found)]
            for decision in found:
                self.taken.update(decision.written.region.own if decision.written else ())
                yield decision

    def join(self, twins: Product, first: Decision) -> Decision:
        """The decision on both products, or else on the first, if they would gain more apart."""
        second = self.decide(Product((twins.last,), twins.last), first.written.region.own if first.written else ())
        both = self.decide(twins)
        if both.written and both.gain + DOUBT * both.microseconds >= first.gain + second.gain:
            return both
        why = "they gain more apart" if both.written else both.why
        return replace(first, why=f"{first.why}; not joined with the next product of its input: {why}")

    def decide(self, product: Product, also_taken: Iterable[Node] = ()) -> Decision:
        target = _target_of(product.root, self.policy)
        is_timed = not self.policy.always and target.name != "cpu"
        barred, notes, tried = set[Node](), list[str](), list[Decision]()
        while True:
            region = Grower(self.flow, product, self.taken.union(also_taken), barred).best()
            if not meet(self.flow, region):
                notes += [] if tried or notes else ["no region holds both"]
                break
            if not region.outputs or not (is_timed or region.worth > 0):
                break
            decision, refused = self.weigh(region, target, is_timed)
            notes += [f"{_name(node)} stays outside: {why}" for node, why in refused.items()]
            tried += [] if refused else [decision]
            if not region.grown or (decision.written and not is_timed):
                break
            # A copy into another layout may be slow to store, so it is tried without. Last comes the product alone.
            copies = {node for node in region.own if str(node.target) == CLONE}
            if decision.written and not copies:
                break
            barred |= (refused.keys() or copies or set(region.own)) - {*product.roots}
        if fused := [decision for decision in tried if decision.written]:
            best = max(fused, key=lambda decision: decision.gain)
            return replace(best, why="; ".join(dict.fromkeys([best.why, *notes])))
        if not region.grown and len(tried) < 2 and not notes and not product.is_joined:
            notes.append(self.lack(product))
        return Decision(product, None, "; ".join(dict.fromkeys([*notes, *(decision.why for decision in tried[:1])])))

    def weigh(self, region: Region, target: _target.Target, is_timed: bool) -> tuple[Decision, dict[Node, str]]:
        """Also returns the nodes that the planner refused."""
        written = write(self.flow, region)
        verdict = judge(Call.of(written), target, tf32_allowed())
        if verdict.obstacle:
            refused = {
                node: why
                for step, why in verdict.refused.items()
                for node in self.computing(written.nodes[step], region)
            }
            return Decision(region.product, None, verdict.obstacle), refused
        if not is_timed:
            why = f"saves {region.saved_bytes:,} bytes"
            return Decision(region.product, written, why, region.worth, verdict.task), {}
        if region.product.is_joined and verdict.task is None and (target.capability or (0, 0)) >= (9, 0):
            return Decision(region.product, None, "Triton's kernel could not use the copy engine"), {}
        ours, theirs = times(written, verdict, target, self.policy.graphed)
        why = f"{ours:.1f} us against {theirs:.1f}"
        if theirs - ours <= MARGIN * ours:
            return Decision(region.product, None, f"no gain is expected, at {why}"), {}
        return Decision(region.product, written, why, theirs - ours, verdict.task, ours), {}

    def computing(self, node: Node, region: Region) -> list[Node]:
        """The node, or for a view the region's nodes that read it."""
        if self.flow.kind[node] is Kind.VIEW:
            return [found for user in node.users for found in self.computing(user, region)]
        return [node] if node in region.grown or node in region.inlined else []

    def lack(self, product: Product) -> str:
        """Why a product has no epilogue."""
        flow, readers = self.flow, self.flow.readers[product.root]
        if not (fusable := [reader for reader in readers if flow.is_fused(reader)]):
            return f"it goes straight to {', '.join(dict.fromkeys(map(_name, readers))) or 'nothing'}"
        if any(stage > flow.stage[product.root] for reader in fusable for stage in flow.due[reader]):
            return "what reads it waits for a later kernel"
        return f"fusing {', '.join(dict.fromkeys(map(_name, fusable)))} would save no traffic"


def _name(node: Node) -> str:
    return "the output" if node.op == "output" else getattr(node.target, "__name__", node.name).partition(".")[0]
