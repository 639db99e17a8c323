"""`save_pretrained`, read back by transformers with compressed-tensors, and by ourselves."""

import json
import os
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import error, tiny, tokens

import gemmsmith as gs
from gemmsmith._formats import NAMED
from gemmsmith._models import folder, layers, layout


def read_by_transformers(path):
    pytest.importorskip("compressed_tensors")
    from transformers import AutoModelForCausalLM

    model, problems = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not any(problems.values()), problems
    return model


def files(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def saved(path, kind="llama", *formats, dtype=torch.bfloat16, filter=None, **changes):
    model = tiny(kind, dtype, **changes)
    gs.quantize_(model, *formats, filter=filter)
    gs.save_pretrained(model, path)
    return model


def assert_same_logits(loaded, model, tolerance):
    with torch.no_grad():
        assert error(loaded(tokens()).logits, model(tokens()).logits) <= tolerance


@pytest.mark.parametrize("weights", NAMED)
def test_each_named_format_reads_back(weights, tmp_path):
    # compressed-tensors widens 4-bit floats, and e8m0 scales, to bfloat16 alone
    dtype, tolerance = (torch.bfloat16, 0.025) if weights in ("nvfp4", "mxfp4", "mxfp8") else (torch.float32, 1e-5)
    model = saved(tmp_path, "llama", weights, dtype=dtype, tie_word_embeddings=True)

    ours = gs.from_pretrained(tmp_path, "cpu")

    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert_same_logits(ours, model, 1e-3 if weights == "nvfp4" else 0)
    assert_same_logits(read_by_transformers(tmp_path), model, tolerance)


@settings(max_examples=40)
@given(
    element=st.sampled_from(["int4", "int8", "e4m3"]),
    block=st.sampled_from([(1, -1), (-1, -1), (1, 32), (1, 128), (4, 64), (-1, 32), (8, -1)]),
    has_zeros=st.booleans(),
    shape=st.tuples(st.sampled_from([1, 13, 24]), st.sampled_from([48, 96, 192])),
)
def test_compressed_tensors_decompresses_a_matrix_to_its_values(element, block, has_zeros, shape):
    tool = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import BaseCompressor

    format = gs.Format(element, block, zero_point="int" if has_zeros and element != "e4m3" else "none")
    q = gs.quantize(torch.randn(shape) + 0.5, format)

    scheme = tool.QuantizationScheme(targets=[], **layout.scheme(q, None))
    values = BaseCompressor.get_value_from_registry(scheme.format).decompress(layout.tensors(q, None), scheme)

    assert torch.equal(values["weight"], q.dequantize())


@pytest.mark.parametrize(
    ("weights", "activations"),
    [
        ("fp8", layers.Activations("fp8")),
        ("fp8_128x128", layers.Activations("fp8_1x128")),
        ("fp8_tensor", layers.Activations("fp8_tensor", torch.tensor(0.004))),
        (
            "int8",
            layers.Activations(gs.Format("int8", (-1, -1), zero_point="int"), torch.tensor(0.02), torch.tensor(9)),
        ),
    ],
    ids=["by token", "by group", "static", "static with a zero point"],
)
def test_activations_are_quantized_alike_after_loading(weights, activations, tmp_path):
    model, name = tiny("llama"), "model.layers.0.mlp.up_proj"
    layers.set_dense(model, name, gs.quantize(model.get_submodule(name).weight.detach(), weights), activations)

    gs.save_pretrained(model, tmp_path)

    assert_same_logits(gs.from_pretrained(tmp_path, "cpu"), model, 0)
    assert_same_logits(read_by_transformers(tmp_path), model, 1e-5)


def test_calibrated_nvfp4_activations_read_back(tmp_path):
    model, name = tiny("llama", torch.bfloat16), "model.layers.0.mlp.up_proj"
    weight = gs.quantize(model.get_submodule(name).weight.detach(), "nvfp4")
    layers.set_dense(model, name, weight, layers.Activations("nvfp4", torch.tensor(2.0**-9)))

    gs.save_pretrained(model, tmp_path)

    assert gs.from_pretrained(tmp_path, "cpu").get_submodule(name).input_scale.item() == 2.0**-9
    assert read_by_transformers(tmp_path).get_submodule(name).input_global_scale.item() == 2.0**9


@pytest.mark.filterwarnings("error:transformers does not read")
@pytest.mark.parametrize(
    ("kind", "experts", "others"),
    [
        ("qwen3_moe", gs.Format("int4", (1, 64)), "int4"),
        ("mixtral", "fp8", "fp8"),
        ("mixtral", None, "int8"),
        ("llama4_text", "int4", "fp8"),
        ("llama4_text", None, "int8"),
    ],
)
def test_experts_and_mixed_formats_read_back(kind, experts, others, tmp_path):
    model = tiny(kind)
    if experts == "fp8":  # transformers 5.17 rounds these to bfloat16, which holds them if scales are powers of two
        for stack in (parameter.data for parameter in model.parameters() if parameter.ndim == 3):
            stack[..., 0] = 448 / 2 ** torch.randint(8, 10, stack.shape[:-1])
    gs.quantize_(model, experts, filter=lambda name, module: name.endswith("experts"))
    gs.quantize_(model, others, filter=lambda name, module: "self_attn" in name)

    gs.save_pretrained(model, tmp_path)

    assert_same_logits(gs.from_pretrained(tmp_path, "cpu"), model, 0)  # so dense experts run through `moe` there too
    theirs = read_by_transformers(tmp_path)
    if experts == "fp8":
        theirs.model.layers[0].mlp.experts.float()
    assert_same_logits(theirs, model, 1e-5)


@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        ("gpt2", "int4"),
        ("qwen3_moe", "int4"),
        ("mixtral", "fp8_128x128"),
        ("gpt_oss", "mxfp4"),
        ("gpt_oss", "fp8_128x128"),
        ("granitemoe", "int8"),
    ],
)
def test_what_only_we_read_back_comes_with_a_warning(kind, weights, tmp_path):
    with pytest.warns(UserWarning, match="transformers does not read") as caught:
        model = saved(tmp_path, kind, weights)

    assert [warning.filename for warning in caught] == [__file__]
    assert_same_logits(gs.from_pretrained(tmp_path, "cpu"), model, 0)
    if kind in ("gpt2", "gpt_oss", "granitemoe"):  # whose weights it would leave random
        with pytest.raises(ValueError, match="need_gemmsmith_to_load"):
            read_by_transformers(tmp_path)


@pytest.mark.parametrize("kind", ["t5", "falcon", "mamba2"])
def test_packed_weights_that_an_initialiser_trips_over_come_with_a_warning(kind, tmp_path):
    pytest.importorskip("compressed_tensors")
    gs.quantize_(model := tiny(kind), "int8")
    before, random = {name: tensor.clone() for name, tensor in model.state_dict().items()}, torch.get_rng_state()

    with pytest.warns(UserWarning, match="transformers does not read packed weights in"):
        gs.save_pretrained(model, tmp_path)

    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random)
    with pytest.raises(AttributeError, match="weight"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.filterwarnings("error:transformers does not read")
@pytest.mark.parametrize("taken", ["_proj", "k_proj", "o_proj"])
def test_layers_that_the_architecture_stores_joined_read_back(taken, tmp_path):
    model = saved(tmp_path, "nomic_bert", "int4", dtype=torch.float32, filter=lambda name, _: name.endswith(taken))

    assert_same_logits(gs.from_pretrained(tmp_path, "cpu"), model, 0)
    pytest.importorskip("compressed_tensors")
    assert_same_logits(type(model).from_pretrained(tmp_path), model, 1e-5)


def test_dense_weights_that_transformers_fails_to_join_come_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"transformers does not read .* rule for linear_attn\.conv1d"):
        model = saved(tmp_path, "olmo_hybrid", "int8")

    assert_same_logits(gs.from_pretrained(tmp_path, "cpu"), model, 0)


@pytest.mark.parametrize("weights", ["int4", "fp8", "nvfp4", "mxfp4"])
def test_a_weight_that_loading_would_refuse_replaces_no_checkpoint(weights, tmp_path):
    gs.save_pretrained(model := tiny("llama"), tmp_path)
    earlier = files(tmp_path)
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    gs.quantize_(model, weights)

    with pytest.raises(ValueError, match=r"up_proj cannot be saved: .* NaN"):
        gs.save_pretrained(model, tmp_path)

    assert files(tmp_path) == earlier


def test_settings_for_compiling_do_not_spoil_the_saved_ones_for_generating(tmp_path):
    model = tiny("llama")
    model.generation_config.compile_config = pytest.importorskip("transformers").CompileConfig()
    model.generation_config.eos_token_id = 5

    gs.save_pretrained(model, tmp_path)

    assert gs.from_pretrained(tmp_path, "cpu").generation_config.eos_token_id == 5


def test_a_quantized_head_is_saved_apart_from_the_embedding(tmp_path):
    model = saved(tmp_path, "llama", "int8", dtype=torch.float32, filter=lambda *_: True, tie_word_embeddings=True)

    assert model.config.tie_word_embeddings and not hasattr(model.config, "quantization_config")
    assert_same_logits(gs.from_pretrained(tmp_path, "cpu"), model, 0)
    assert_same_logits(read_by_transformers(tmp_path), model, 1e-5)


@pytest.mark.parametrize(
    ("kind", "formats", "message"),
    [
        ("llama", [gs.Format("int4", zero_point="float")], "q_proj .* float zero points"),
        ("llama", [gs.Format("e5m2")], "e5m2"),
        ("llama", [gs.Format("int4", (1, 100))], "groups of 100 in rows of 128"),
        ("llama", ["fp8", gs.Format("e4m3", (1, 96))], "groups of 96 in rows of 128, for activations"),
        ("llama", ["nvfp4", "nvfp4"], "without a calibrated scale"),
        ("llama", ["fp8", "fp8_128x128"], "activations in fp8_128x128"),
        ("gpt_oss", [gs.Format("e2m1", (1, 64))], "e2m1"),
    ],
)
def test_a_format_that_the_layout_cannot_hold_is_refused_before_writing(kind, formats, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        saved(tmp_path / "new", kind, *formats)

    assert not list(tmp_path.iterdir())


def test_a_layer_that_is_wrapped_by_the_compiler_is_refused_before_writing(tmp_path):
    model = tiny("llama")
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")

    with pytest.raises(ValueError, match=r"layers\.0\._orig_mod is wrapped by torch\.compile"):
        gs.save_pretrained(model, tmp_path)

    assert not list(tmp_path.iterdir())


def test_a_tilde_is_the_home_folder_as_in_loading(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)

    model = saved("~/model", "llama", "int8")

    assert_same_logits(gs.from_pretrained("~/model", "cpu"), model, 0)


def test_a_save_replaces_a_checkpoint_whole_or_not_at_all(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(folder, "SHARD_BYTES", 70_000)
        model = saved(tmp_path, "llama", "int8")
    (tmp_path / "notes.txt").write_text("mine")
    earlier, other, replace = files(tmp_path), tiny("llama"), os.replace
    assert_same_logits(gs.from_pretrained(tmp_path, "cpu"), model, 0)
    assert len(set(json.loads(earlier["model.safetensors.index.json"])["weight_map"].values())) > 1

    def fail_at(step, real):
        calls = iter(range(100))

        def call(*args):
            if next(calls) == step:
                raise OSError("the disk is full")
            return real(*args)

        return call

    faults = [("os.replace", fail_at(step, replace)) for step in range(len(earlier) - 1 + 3)]
    for name, fault in [("safetensors.torch.save_file", fail_at(0, None)), *faults]:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="disk is full"):
            patch.setattr(name, fault)
            gs.save_pretrained(other, tmp_path)
        assert files(tmp_path) == earlier

    gs.save_pretrained(other, tmp_path)
    assert set(files(tmp_path)) == {"config.json", "generation_config.json", "model.safetensors", "notes.txt"}
    assert_same_logits(read_by_transformers(tmp_path), other, 0)


def test_the_absence_of_transformers_is_one_line(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "transformers", None)

    with pytest.raises(ImportError, match=r"^save_pretrained needs transformers: pip install \S+$"):
        gs.save_pretrained(torch.nn.Linear(2, 2), tmp_path)


def test_transformers_own_save_names_ours(tmp_path):
    gs.quantize_(model := tiny("llama"), "int8")

    with pytest.raises(RuntimeError, match=r"gs\.save_pretrained"):
        model.save_pretrained(tmp_path)


def test_loading_peaks_at_little_more_than_the_checkpoint_and_one_dense_layer(real_card, tmp_path):
    saved(tmp_path, "llama", "int4", hidden_size=512, intermediate_size=1024, num_hidden_layers=8)
    size, dense_layer = (tmp_path / "model.safetensors").stat().st_size, 2 * 512 * 1024
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()

    gs.from_pretrained(tmp_path, real_card.device)

    assert 0.9 * size < torch.cuda.max_memory_allocated() - before <= 1.3 * size + dense_layer
