"""Times candidates for the products of a script, of a saved workload or of given shapes, and writes a table."""

import argparse
import contextlib
import runpy
import sys
from pathlib import Path

import torch

import gemmsmith as gs
from gemmsmith import _target
from gemmsmith._cli import options
from gemmsmith._cli.case import step
from gemmsmith._cli.errors import UsageError
from gemmsmith._cli.table import entries
from gemmsmith._tables.calls import Call
from gemmsmith._tables.table import Config, Entry
from gemmsmith._tuner import offline

_FOR_SHAPES = ("epilogue", "arg", "bias", "out_dtype", "backend", "fast_math", "backward", "batch_invariant")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("what", nargs="+", metavar="WHAT", help="script.py (its arguments after --), workload.json, or shapes MxNxK")
    add("-o", "--output", metavar="FILE", help="the table to write, or to add to")
    add("--save-workload", metavar="FILE", help="write the calls; without -o, nothing is tuned and no GPU is needed")
    add("--again", action="store_true", help="also tune calls that the table has a current entry for")
    add("--ranges", action="store_true", help="let each entry cover fewer rows too, down to half or to the next entry")
    add("--device", help="cuda or cuda:N (default: the current GPU)")
    add("-e", "--epilogue", action="append", default=[], help=f"{options.EPILOGUE_HELP}; may be repeated")
    options.add_product_options(parser)
    add("--backward", action="store_true", help="tune the shapes' training steps")
    add("--batch-invariant", action="store_true", help="tune the shapes for gs.batch_invariant()")


def run(args: argparse.Namespace) -> int:
    if not args.output and not args.save_workload:
        raise UsageError("name the table to write with -o FILE, or only record the calls with --save-workload FILE")
    if args.config:
        raise UsageError("--config cannot be tuned: a call that has a config takes nothing from a table")
    for file in filter(None, (args.output, args.save_workload)):
        if not Path(file).parent.is_dir():
            raise UsageError(f"cannot write {file}: there is no folder {Path(file).parent}")
    try:
        device = offline.device_for(args.device)
    except (RuntimeError, ValueError) as error:
        raise UsageError(f"--device {args.device}: {error}") from error
    if args.output and not _target.of_device(device).runs_triton:
        raise UsageError(
            "tuning needs a GPU. Here, --save-workload without -o records the calls for a machine with one"
        )
    table = gs.Table.load(args.output) if args.output and Path(args.output).exists() else gs.Table()

    workload = _workload(args)
    if not len(workload):
        raise UsageError(f"{args.what[0]} makes no call of gemmsmith's that could be tuned")
    if args.save_workload:
        workload.save(args.save_workload)
        print(f"Wrote {len(workload)} calls to {args.save_workload}.")
    if args.output:
        _tune(args, list(workload), table, device)
    return 0


def _tune(args: argparse.Namespace, calls: list[Call], table: gs.Table, device: torch.device) -> None:
    """Saves after each entry, so that a run that is cut short can be taken up again."""
    target = _target.of_device(device)

    def own_entries(call: Call) -> list[Entry]:
        """Those that were tuned for the call, and perhaps widened since."""
        key = offline.key_for(call, device)
        found = (entry for _, entry in table._serving(key, target) if entry.call is not None)
        return [entry for entry in found if (entry.key.m[1], entry.key.device) == (key.m[1], key.device)]

    def is_current(call: Call) -> bool:
        configs = [config for entry in own_entries(call) for config in entry.configs]
        return any(not one.is_stale and call.settings.backend in (None, one.backend) for one in configs)

    wanted = [call for call in calls if args.again or not is_current(call)]
    if len(wanted) < len(calls):
        print(f"{len(calls) - len(wanted)} of the calls are in {args.output} already. --again tunes them anew.")
    for entry in offline.entries(wanted, device, progress=True):
        for old in own_entries(Call.from_text(entry.call or "")):  # it keeps its range, and other back ends' configs
            backends = {config.backend for config in entry.configs}
            kept = [config for config in old.configs if config.backend not in backends and not config.is_stale]
            entry = entry._replace(key=old.key, configs=tuple(sorted((*entry.configs, *kept), key=_is_not_hopper)))
        table = table.merge(gs.Table([entry]))
        table.save(args.output)
    table = offline.widened(table) if args.ranges else table
    table.save(args.output)
    print(f"{args.output} has {entries(len(table))}.")


def _is_not_hopper(config: Config) -> bool:
    """Where Hopper's kernels can run, calls that name no back end expect them."""
    return config.backend != "hopper"


def _workload(args: argparse.Namespace) -> gs.Workload:
    first, *others = args.what
    if first.lower().endswith((".py", ".json")):
        if given := [name for name in _FOR_SHAPES if getattr(args, name)]:
            raise UsageError(f"--{given[0].replace('_', '-')} describes shapes, and {first} has calls of its own")
        if first.lower().endswith(".py"):
            return _of_script(first, others)
        if others:
            raise UsageError(f"give one workload, not also {others[0]}")
        return gs.Workload.load(first)
    try:
        shapes = list(map(options.shape, args.what))
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"{error}. A script's name ends in .py, and a workload's in .json") from error
    epilogues = options.find_epilogues(args, args.epilogue or ["none"])
    with gs.record() as workload, gs.batch_invariant() if args.batch_invariant else contextlib.nullcontext():
        for case in (options.make_case(args, shape, epilogue) for shape in shapes for epilogue in epilogues):
            inputs = case.inputs(torch.device("meta"))
            step(case.fused, inputs) if args.backward else case.fused(inputs)
    return workload


def _of_script(file: str, arguments: list[str]) -> gs.Workload:
    """Runs it as `python file` would."""
    if not Path(file).is_file():
        raise UsageError(f"there is no script {file}")
    outer = sys.argv, sys.path[:]
    sys.argv = [file, *arguments]
    sys.path.insert(0, str(Path(file).resolve().parent))
    try:
        with gs.record() as workload:
            runpy.run_path(file, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise UsageError(f"{file} failed, with exit status {stop.code}") from None
    finally:
        sys.argv, sys.path[:] = outer
    return workload
