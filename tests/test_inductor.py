"""TorchInductor's lookup table, imported and exported."""

import json
import warnings
from pathlib import Path
from types import SimpleNamespace

import paper
import pytest
import torch
from epilogues import swiglu
from test_tables import SMALL, entry, meta, text_of

import gemmsmith as gs
from gemmsmith._cli import main
from gemmsmith.compat.inductor import export_table, import_table

SAMPLE = Path(__file__).parents[2] / "shared" / "tables" / "inductor.json"
M, N, K = 256, 512, 128
TILE = {"BLOCK_M": 32, "BLOCK_N": 64, "BLOCK_K": 32, "num_stages": 2, "num_warps": 2}
MM = {"template_id": "triton::mm", **TILE}
A, B, C = meta(M, K), meta(N, K).T, meta(K, N)
A3, B3, BIAS = meta(3, M, K), meta(3, K, N), meta(N)


def key(op, *tensors, device=None, **scalars):
    """PyTorch's own code writes it."""
    choices = pytest.importorskip("torch._inductor.lookup_table.choices").LookupTableChoices()
    choices._get_device_key = lambda _: device or "any"
    inputs = SimpleNamespace(
        device=lambda: None,
        dtypes=lambda: [t.dtype for t in tensors],
        shapes_hinted=lambda: [t.shape for t in tensors],
        strides_hinted=lambda: [t.stride() for t in tensors],
        _scalars=scalars,
    )
    return choices.make_lookup_key(inputs, op, include_device=bool(device))


@pytest.fixture(autouse=True)
def strict_and_uncompiled():
    with paper.without_compilers(), warnings.catch_warnings():
        warnings.filterwarnings("error", "These configs")
        yield


INT8 = meta(M, K, dtype=torch.int8), meta(N, K, dtype=torch.int8).T
OPS = {
    "mm": ((A, B), {}, (gs.matmul, A, B, swiglu)),
    "bmm": ((A3, B3), {}, (gs.matmul, A3, B3)),
    "int_mm": (INT8, {}, (gs.matmul, *INT8)),
    "addmm": ((BIAS.expand(M, N), A, B), {"alpha": 1e20, "beta": -1.5}, (gs.linear, A, B.T, torch.add, BIAS)),
    "baddbmm": ((meta(3, M, N), A3, B3), {"alpha": 1, "beta": 1}, (gs.matmul, A3, B3, torch.add, meta(3, M, N))),
    "mm_plus_mm": ((A, B, A, C), {}, (gs.mm_plus_mm, A, B, A, C)),
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("device", "target"), [(None, "l4"), (paper.H100.name, "h100"), ("gfx942:xnack+", "mi300x")])
def test_each_op_serves_its_product_and_comes_back(op, device, target):
    tensors, scalars, call = OPS[op]
    given = {key(op, *tensors, device=device, **scalars): [{**MM, "template_hash": "never checked", "kpack": 2}]}
    with gs.use_table(import_table(given)) as table:
        report = gs.explain(*call, target=target)
        assert gs.explain(*call, target="a100").chosen_by == ("heuristic" if device else "table")

    wanted = {"block_m": 32, "block_n": 64, "block_k": 32, "stages": 2, "warps": 2, "split_k": 1}
    assert (report.backend, report.chosen_by) == ("triton", "table")
    assert wanted.items() <= report.kernels[0].config.items()
    assert export_table(table) == given


PERSISTENT = ["mm_persistent_tma", "mm_persistent", "blackwell_ws_persistent_device_tma"]
PERSISTENT += ["scaled_mm_device_tma_epilogue_scaling", "scaled_mm_device_tma_main_loop_scaling"]
ATEN = ["mm", "addmm", "bias_addmm", "bmm", "baddbmm", "_int_mm", "_scaled_mm", "_mm_plus_mm"]


@pytest.mark.parametrize(
    ("config", "backend", "fields"),
    [
        *(({"template_id": f"triton::{name}"}, "triton", {"persistent": False}) for name in ("bmm", "mm_plus_mm")),
        *(({"template_id": f"triton::{name}", **TILE}, "triton", {"persistent": True}) for name in PERSISTENT),
        *(({"template_id": f"aten::{name}"}, "torch", {}) for name in ATEN),
        *(({"template_id": name}, "torch", {}) for name in ("contiguous_mm", "contiguous_addmm")),
        ({"template_id": "decompose_k", "k_split": 2}, "hopper", {"split_k": 2}),
        ({"template_id": "decompose_k", "k_split": 128}, "triton", {"split_k": 128}),
    ],
)
def test_each_template_has_a_back_end(config, backend, fields):
    given = {key("mm", A, B): [{"template_id": "cutlass"}, {**MM, "BLOCK_M": 48}, config]}
    with gs.use_table(import_table(given)) as table:
        report = gs.explain(gs.matmul, A, B)

    assert (report.backend, report.chosen_by) == (backend, "table")
    assert not fields or fields.items() <= report.kernels[0].config.items()
    assert export_table(table) == given


def test_a_bias_chooses_between_addmm_and_mm_and_an_empty_entry_hides_nothing():
    given = {
        key("mm", A, B, device=paper.H100.name): [],
        key("mm", A, B): [MM],
        key("addmm", BIAS, A, B, alpha=1, beta=1): [{"template_id": "aten::addmm"}],
    }
    with gs.use_table(import_table(given)) as table:
        assert [gs.explain(gs.matmul, A, B, bias=bias).backend for bias in (None, BIAS)] == ["triton", "torch"]
    assert export_table(table) == given


@pytest.mark.skipif(not SAMPLE.exists(), reason="the sample is not here")
def test_the_sample_passes_through_a_file_of_ours(tmp_path):
    ours, back = str(tmp_path / "ours.json"), tmp_path / "back.json"
    assert main(["table", "import", str(SAMPLE), "-o", ours]) == 0
    assert main(["table", "check", ours]) == 0
    assert main(["table", "export", ours, "-o", str(back)]) == 0

    assert json.loads(back.read_text()) == json.loads(SAMPLE.read_text())
    with gs.use_table(ours):
        reports = [gs.explain(gs.linear, meta(4096, 4096), meta(4096, 4096), target=card) for card in ("h100", "h200")]
    assert [report.kernels[0].config["block_n"] for report in reports] == [256, 128]


def test_our_own_entries_are_exported_or_listed(tmp_path):
    triton = {"backend": "triton", "block_m": 32, "block_n": 64, "block_k": 256, "stages": 2, "warps": 2}
    entries = [
        entry(triton, SMALL, {"backend": "triton", "split_k": 4}, epilogue="none"),
        entry(triton, {"backend": "torch"}, bias=True),
        entry(triton, epilogue="relu:0"),
        entry(triton, m=[1, 8]),
        entry(triton, m=2**61, n=2**61, epilogue="add:0"),
    ]
    (path := tmp_path / "table.json").write_text(text_of(*entries))
    with pytest.warns(
        UserWarning, match=r"(?s)entries\[0\].*Hopper.*entries\[2\].*epilogue.*entries\[3\].*range.*large"
    ):
        exported = export_table(gs.Table.load(path))

    assert {text: [config["template_id"] for config in configs] for text, configs in exported.items()} == {
        key("mm", A, B): ["triton::mm", "decompose_k"],
        key("addmm", BIAS.expand(M, N), A, B, alpha=1, beta=1): ["triton::mm"],
        key("addmm", BIAS, A, B, alpha=1, beta=1): ["aten::addmm"],
    }
    assert {**MM, "BLOCK_K": 256, "EVEN_K": False}.items() <= exported[key("mm", A, B)][0].items()


def test_an_edit_after_import_is_exported(tmp_path):
    import_table({key("mm", A, B): [MM]}).save(path := tmp_path / "table.json")
    path.write_text(path.read_text().replace('"block_m": 32', '"block_m": 16').replace('"m": 256', '"m": 64'))
    assert export_table(path)[key("mm", A[:64], B)][0]["BLOCK_M"] == 16


def test_an_edit_keeps_the_other_fields_and_even_k_true(tmp_path):
    def after(old, new):
        import_table({key("mm", A, B): [config]}).save(path := tmp_path / "table.json")
        path.write_text(path.read_text().replace(old, new))
        ((exported,),) = export_table(path).values()
        return exported

    config = {**MM, "template_id": "triton::mm_persistent", "EVEN_K": True, "GROUP_M": 4, "template_hash": "1"}
    assert after('"block_k": 32', '"block_k": 256') == {**config, "BLOCK_K": 256, "EVEN_K": False}
    assert after('"k": 128', '"k": 100')["EVEN_K"] is False


def test_the_last_table_of_a_merge_wins_whether_it_was_imported_or_not(tmp_path):
    (path := tmp_path / "table.json").write_text(text_of(entry(SMALL)))
    ours, theirs = gs.Table.load(path), import_table({key("mm", A, B): [MM]})
    assert (ours.merge(theirs), theirs.merge(ours)) == (theirs, ours)
    one, other = ({key("addmm", bias, A, B, alpha=1, beta=1): [MM]} for bias in (BIAS, BIAS.expand(M, N)))
    assert export_table(import_table(one).merge(import_table(other))) == one | other


def test_inductor_can_pass_an_exported_config_to_its_template(tmp_path):
    choice = pytest.importorskip("torch._inductor.kernel_template_choice").KernelTemplateChoice
    config = {"backend": "triton", "block_m": 32, "block_n": 64, "block_k": 32, "stages": 2, "warps": 2}
    (path := tmp_path / "table.json").write_text(text_of(entry(config, modes=["tf32"])))
    ((exported,),) = export_table(path).values()
    template = SimpleNamespace(choice_or_none=lambda **given: SimpleNamespace(**given))
    params, inputs = SimpleNamespace(to_kwargs=lambda: exported), SimpleNamespace(nodes=list)

    made = choice(template, params, {"ALLOW_TF32": False}, None, inputs).choice
    assert (made.BLOCK_N, made.ALLOW_TF32) == (64, False)


GOOD = "((torch.float16, [8, 4], [4, 1]), (torch.float16, [4, 2], [2, 1]))+mm"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({GOOD: [MM, TILE]}, r"entry '\(\(torch.*configs\[1\]: it lacks the field 'template_id'"),
        ({GOOD: MM}, "must be a list"),
        ({GOOD: [{**MM, "BLOCK_M": "64"}]}, "BLOCK_M is '64'"),
        ({GOOD: [{**MM, "ACC_TYPE": torch.float32}]}, "ACC_TYPE is"),
        ({GOOD: [{"template_id": "decompose_k"}]}, "k_split is None"),
        ({GOOD.replace("[8, 4]", "[print(1), 4]"): []}, "the key must be"),
        ({GOOD.replace("float16", "load"): []}, "dtype is 'load'"),
        ({GOOD.replace("[4, 2]", "[5, 2]"): []}, "do not fit mm"),
        ({GOOD.replace("[8, 4]", f"[{10**17}, 4]"): []}, "too large"),
        ({GOOD.replace("+mm", "+conv"): []}, "op is 'conv'"),
        ({GOOD.replace("+mm", "+addmm"): []}, "addmm takes 3"),
        ({7: []}, "the key must be text"),
        ([], "must be a dict"),
    ],
)
def test_a_malformed_table_names_the_cause(given, cause):
    with pytest.raises(gs.TableError, match=cause):
        import_table(given)
