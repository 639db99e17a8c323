"""A damaged table, workload or checkpoint is read or refused: soon, in little memory, and with our own error."""

import json
import random

import damage
import paper
import pytest
import torch
from epilogues import swiglu

import gemmsmith as gs
from gemmsmith._tables.audit import audit
from gemmsmith._tables.key import Key
from gemmsmith._tables.table import Config, Entry
from gemmsmith.compat.inductor import export_table, import_table

TILE = {"block_m": 64, "block_n": 64, "block_k": 32, "stages": 3, "warps": 4}


@pytest.fixture(scope="module")
def workload():
    x, w = torch.ones(32, 128, dtype=torch.bfloat16), torch.ones(64, 128, dtype=torch.bfloat16)
    with gs.record() as made:
        gs.linear(x, w, lambda acc: (swiglu(acc) * 0.5, torch.cat([acc, -acc], -1).float().amax(-1)), bias=w[:, 0])
        gs.linear(x, w)
        gs.linear(x, gs.quantize(w, "int4"))
        gs.grouped_matmul(x, w.T.expand(2, -1, -1), torch.tensor([3, 32]))
        gs.grouped_matmul([x, x[:8]], [w.T, w.T])
    return made


def table_of(workload):
    return gs.Table(Entry(Key.of(call.work()), (Config.of("triton", TILE),), call=call.to_text()) for call in workload)


def outcomes(read, path, error, count, damaged=damage.damaged_json):
    """What `read` makes of each of `count` damaged copies that it accepts. It must refuse some, and name the folder."""
    sound, rng, accepted = path.read_bytes(), random.Random(0), []
    for _ in range(count):
        path.write_bytes(damaged(sound, rng))
        try:
            with damage.within_limits(seconds=5):
                accepted.append(read(path))
        except error as refusal:
            assert str(path.parent) in str(refusal)
    path.write_bytes(sound)
    assert len(accepted) < count
    return accepted


def test_tables(workload, tmp_path):
    table_of(workload).save(path := tmp_path / "table.json")
    for table in outcomes(gs.Table.load, path, gs.TableError, 200):
        table.save(path)
        assert gs.Table.load(path) == table


@pytest.mark.filterwarnings("ignore:These configs")
def test_inductors_tables(workload, tmp_path):
    plain = gs.Table(entry._replace(key=entry.key._replace(epilogue=None)) for entry in table_of(workload))
    (path := tmp_path / "table.json").write_text(json.dumps(export_table(plain)))
    for table in outcomes(import_table, path, gs.TableError, 200):
        assert import_table(export_table(table)).merge(table).merge(table) == table


def test_workloads(workload, tmp_path):
    workload.save(path := tmp_path / "workload.json")
    assert all(len(read) <= len(workload) for read in outcomes(gs.Workload.load, path, gs.TableError, 150))


@pytest.mark.parametrize(
    ("sound", "damaged", "fault"),
    [
        ("['node:2',1,0,1]", "['node:2',1,'text:0',1]", "one that slice takes"),
        ("[['node:", "[[7,'node:", "one that cat takes"),
        ("'aten.amax.default','float32',[32],['node:", "'aten.amax.default','float32',[32],[7,'node:", "no kernel"),
    ],
)
def test_a_call_whose_nodes_make_no_sense_is_a_finding(workload, sound, damaged, fault):
    entry = next(iter(table_of(workload)))
    assert sound in entry.call

    with paper.without_compilers():
        (finding,) = audit(gs.Table([entry._replace(call=entry.call.replace(sound, damaged, 1))]), paper.H100)

    assert fault in finding.faults[-1]
