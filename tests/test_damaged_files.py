"""A damaged table, workload or checkpoint is read or refused: soon, in little memory, and with our own error."""

import json
import random
import re

import checkpoints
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


def load(path):
    return gs.from_pretrained(path.parent, device="cpu")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.mark.filterwarnings("ignore:.*does not use")
@pytest.mark.parametrize("file", ["config.json", "model.safetensors.index.json", "part-0.safetensors"])
def test_checkpoints(file, tmp_path, transformers):
    made = checkpoints.checkpoint(checkpoints.ct_packed(symmetric=False, reordered=True))
    load(path := made.save(tmp_path, shards=2) / file)  # what it imports is no part of the limits
    damaged = damage.damaged_json if file.endswith("json") else damage.damaged_safetensors

    for model in outcomes(load, path, gs.CheckpointError, 30, damaged):
        assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def assert_refused(path, message):
    with damage.within_limits(seconds=10), pytest.raises(gs.CheckpointError, match=f"{path.name}: .*{message}"):
        load(path)


@pytest.mark.parametrize(
    "pattern",
    [r"(?:(.)|(.)|.)*\1\2[!?]", "a{99999999999}", "((a{999}){999}){999}", "(" * 999 + ")" * 999],
    ids=range(4),
)
def test_a_pattern_that_would_never_end(pattern, tmp_path, transformers, monkeypatch):
    monkeypatch.setattr("gemmsmith._checkpoints.patterns._SECONDS", 0.02)
    for scheme, field, value in (
        (checkpoints.ct_packed(), "ignore", [f"re:{pattern}"]),
        (checkpoints.gptq(), "dynamic", {pattern: {}}),
    ):
        made = checkpoints.checkpoint(scheme)
        made.config["quantization_config"][field] = value
        assert_refused(made.save(tmp_path) / "config.json", f"{field} holds {re.escape(repr(pattern[:200]))}")


@pytest.mark.parametrize("number", ["²", "9" * 5000], ids=["superscript", "long"])
def test_a_name_with_digits_that_are_no_number(number, tmp_path, transformers):
    made = checkpoints.checkpoint()
    made.tensors[f"model.layers.{number}.weight"] = torch.ones(1)
    assert_refused(made.save(tmp_path) / "model.safetensors", "not the name of any")


def test_json_that_no_reader_could_take(tmp_path, transformers):
    path = checkpoints.checkpoint().save(tmp_path, shards=2) / "model.safetensors.index.json"
    path.write_text(path.read_text().replace("part-0", r"\ud800"))
    assert_refused(path, "not the name of a file")
    path.write_text('{"a":' * 600 + "1" + "}" * 600)
    assert_refused(path, "deeper than the limit")
    with path.open("wb") as file:
        file.truncate(4 << 30)
    assert_refused(path, "larger than the limit")


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gptj", {"n_positions": 10**9}, "embed_positions"),
        ("gpt_neo", {"attention_types": [[["local"], 10**12]]}, "attention_types"),
    ],
)
def test_a_size_that_no_stored_tensor_bounds(kind, changes, message, tmp_path, transformers):
    made = checkpoints.checkpoint()
    made.config = {"model_type": kind, "n_layer": 1, **changes}
    assert_refused(made.save(tmp_path) / "config.json", message)
