"""`quantize_`, its report, and what quantized models can do."""

import copy
import io
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import SIZES, dequantized, error, tiny, tokens
from torch import nn

import gemmsmith as gs
from gemmsmith._formats import NAMED
from gemmsmith._models import layers

pytestmark = pytest.mark.filterwarnings("error::gemmsmith.FusionWarning", "error::gemmsmith.RetraceWarning")


def mlp():
    return nn.Sequential(nn.Linear(160, 48), nn.ReLU(), nn.Linear(48, 8, bias=False))


def reloaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def decibels(exact, near):
    return -20 * math.log10(error(near, exact))


@settings(max_examples=25)
@given(
    weights=st.sampled_from(list(NAMED)),
    activations=st.sampled_from([None, *NAMED]),
    shape=st.sampled_from([(), (0,), (3,), (2, 3)]),
    depth=st.sampled_from([7, 64, 200]),
)
def test_a_layer_multiplies_its_dequantized_operands(weights, activations, shape, depth):
    layer, x = nn.Linear(depth, 5), torch.randn(*shape, depth)
    weight = gs.quantize(layer.weight.detach(), weights).dequantize()
    rows = gs.quantize(x.view(-1, depth), activations).dequantize().view(x.shape) if activations else x

    gs.quantize_(layer, weights, activations)

    expected = F.linear(rows.double(), weight.double(), layer.bias.double())
    torch.testing.assert_close(layer(x), expected.float())


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe", "mixtral", "gpt_oss", "llama4_text", "hunyuan_v1_moe"])
def test_a_model_generates_what_transformers_does_from_the_dequantized_weights(kind):
    model = tiny(kind)
    original, names = copy.deepcopy(model), list(model.state_dict())

    report = gs.quantize_(model, "int4")

    reference = dequantized(model, original)
    assert list(model.state_dict()) == names
    assert {row.skipped for row in report} == {None, "output head"} | ({"router"} if "experts" in str(model) else set())
    assert str(model).count("weights=int4") == sum(row.format == "int4" for row in report) > 3
    assert error(model(tokens()).logits, reference(tokens()).logits) < 1e-5
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(tokens(), **options), reference.generate(tokens(), **options))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_experts_that_stay_dense_run_through_moe_and_train(kind):
    model = tiny(kind)
    original = copy.deepcopy(model)

    report = gs.quantize_(model, None)
    with gs.record() as workload:
        model(tokens(), labels=tokens()).loss.backward()
    original(tokens(), labels=tokens()).loss.backward()

    assert len(workload) and report.nbytes == report.original_nbytes
    for ours, theirs in zip(model.parameters(), original.parameters(), strict=True):
        assert error(ours.grad, theirs.grad) < 1e-4


def test_the_report_gives_bytes_and_both_ratios():
    model, x = mlp(), torch.randn(9, 160)
    original = copy.deepcopy(model)

    report = gs.quantize_(model, "int4", "int8", sample=x)

    row, hidden = report["2"], original[:2](x)
    assert (row.format, row.activations, row.original_nbytes) == ("int4", "int8", 8 * 48 * 4)
    assert row.nbytes == model[2].weight.nbytes and report.nbytes == row.nbytes + report["0"].nbytes + 48 * 4
    assert row.sqnr == pytest.approx(decibels(original[2].weight, model[2].weight.dequantize()))
    assert row.output_sqnr == pytest.approx(decibels(original[2](hidden), model[2](hidden)))
    assert all(text in str(report) for text in (f"{row.sqnr:.1f} dB", f"{row.output_sqnr:.1f} dB", "1,536", "2 of 2"))
    assert model.training and not model[0]._forward_hooks


def test_the_report_says_why_a_layer_was_skipped():
    computed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).double(), nn.Linear(4, 4, device="meta"), nn.LazyLinear(4))
    model.extend([computed, nn.Linear(4, 4)])

    gs.quantize_(model, "fp8", filter=lambda name, module: name == "0")
    report = gs.quantize_(model, filter=lambda name, module: name != "5")

    reasons = ["already quantized", "float64", "no values", "Uninitialized", "computed", "filter"]
    assert all(reason in row.skipped and reason in str(report) for reason, row in zip(reasons, report, strict=True))
    assert model[0].weight.format == report["0"].format == "fp8"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": "int3"}, "weights='int3' is not known"),
        ({"activations": "int3"}, "activations='int3' is not known"),
        ({"weights": None, "activations": "fp8"}, "needs a format for weights"),
        ({"filter": "0"}, "filter must be a function"),
        ({"sample": torch.ones(3)}, "cannot be multiplied"),
    ],
)
def test_bad_arguments_leave_the_model_as_it_was(arguments, message):
    model = mlp()

    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        gs.quantize_(model, **arguments)

    assert type(model[0]) is nn.Linear and model.training and not model[0]._forward_hooks


@pytest.mark.parametrize("takes_head", [False, True])
def test_token_lookup_survives_a_tied_head(takes_head):
    model = tiny("gpt2")
    table = model.transformer.wte.weight.clone()

    report = gs.quantize_(model, filter=(lambda name, module: True) if takes_head else None)

    assert torch.equal(model.transformer.wte(tokens()), table[tokens()])
    assert isinstance(model.lm_head.weight, gs.QuantizedTensor) == takes_head
    assert f"{'was' if takes_head else 'stays'} tied to transformer.wte" in str(report)


@pytest.mark.parametrize("is_adapted_first", [False, True])
def test_a_task_head_of_several_layers_stays_dense_and_trains(is_adapted_first):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    config = transformers.RobertaConfig(**SIZES | {"pad_token_id": 1})
    model = transformers.RobertaForSequenceClassification(config)
    lora = peft.LoraConfig(r=4, task_type="SEQ_CLS")

    report = gs.quantize_(model := peft.get_peft_model(model, lora) if is_adapted_first else model)

    assert {row.skipped for row in report if "classifier" in row.name} == {"output head"}
    assert sum(row.format == "int4" for row in report) == 6
    model = model if is_adapted_first else peft.get_peft_model(model, lora)
    model(tokens(), labels=torch.tensor([0, 1])).loss.backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "modules_to_save" in name)


def test_layers_keep_their_sharing_their_hooks_and_their_own_forward():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model, x, calls = nn.Sequential(nn.Linear(32, 32, bias=False), Doubled(32, 32, bias=False)), torch.randn(32), []
    model[1].weight = model[0].weight
    model[1].register_forward_hook(lambda *_: calls.append(1))

    gs.quantize_(model, "int8", "int8")

    assert model[1].weight is model[0].weight
    assert error(model[1](x), 2 * model[0](x)) < 1e-6 and calls == [1]


@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss"])
def test_state_dicts_and_copies_give_the_same_bits(kind):
    model, other = tiny(kind), tiny(kind)
    for each in (model, other):
        gs.quantize_(each, "nvfp4", "fp8")
    expected = model(tokens()).logits
    copies = [copy.deepcopy(model), reloaded(model, weights_only=False), copy.deepcopy(other).to("meta"), other]
    for each, assign in zip(copies[2:], (True, False), strict=True):
        each.load_state_dict(reloaded(model.state_dict()), assign=assign)
    for name, buffer in model.named_buffers():  # RoPE's are in no state dict
        setattr(copies[2].get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], buffer)

    for each in copies:
        assert str(each) == str(model) and torch.equal(each(tokens()).logits, expected)


def test_moves_and_casts_round_no_scale(device):
    model, x = mlp(), torch.randn(3, 160)
    scale = torch.tensor([0.0123456])
    layers.set_dense(model, "0", gs.quantize(model[0].weight, "fp8"), layers.Activations("fp8_tensor", scale))
    expected, scales = model(x), model[0].weight.scales.clone()

    assert torch.equal(model.to(device).cpu()(x), expected)
    model.to(device, torch.bfloat16)

    assert torch.equal(model[0].input_scale.cpu(), scale) and torch.equal(model[0].weight.scales.cpu(), scales)
    assert error(model(x.to(device, torch.bfloat16)).cpu(), expected) < 0.05 and "(static)" in str(model)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_a_model_moves_while_an_output_holds_its_graph(kind, device):
    model = tiny(kind)
    gs.quantize_(model)
    earlier = model(tokens()).logits

    model.to(device).cpu()

    assert earlier.requires_grad and torch.equal(model(tokens()).logits, earlier)
    assert {parameter.dtype for parameter in model.half().parameters()} == {torch.float16}


@pytest.mark.parametrize("is_removed", [False, True])
def test_layers_under_the_hooks_of_a_device_map_quantize_their_inputs(is_removed):
    hooks = pytest.importorskip("accelerate.hooks")
    model = tiny("mixtral")
    plain = copy.deepcopy(model)
    hooks.attach_execution_device_hook(model, "cpu")
    if is_removed:
        hooks.remove_hook_from_module(model, recurse=True)

    for each in (model, plain):
        gs.quantize_(each, "int8", "int4")

    assert torch.equal(model(tokens()).logits, plain(tokens()).logits)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_gets_the_gradients_that_it_gets_on_dequantized_weights(kind):
    peft = pytest.importorskip("peft")
    model = tiny(kind)
    original = copy.deepcopy(model)
    gs.quantize_(model)
    gradients = []
    for each in (dequantized(model, original), model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=["c_attn", "q_proj", "v_proj"], init_lora_weights=False)
        adapted = peft.get_peft_model(each, config)
        adapted(tokens(), labels=tokens()).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in adapted.parameters() if p.requires_grad]))

    assert error(gradients[1], gradients[0]) < 1e-4


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "weights", "activations"),
    [("llama", "int4", None), ("gpt2", "fp8", "fp8"), ("gpt_oss", "mxfp4", None), ("llama4_text", "int8", None)],
)
def test_a_model_compiles_as_one_graph(kind, weights, activations, device, fresh_compiler):
    model = tiny(kind, torch.bfloat16, device, num_experts_per_tok=4)  # all, so that rounding decides no close choice
    gs.quantize_(model, weights, activations)

    with torch.no_grad():
        logits = torch.compile(model, fullgraph=True)(tokens(device), use_cache=False).logits

        assert error(logits, model(tokens(device)).logits) < (0.1 if activations else 0.03)


def test_a_cuda_graph_of_layers_follows_its_input(real_card):
    model = mlp().to(real_card.device, torch.bfloat16)
    gs.quantize_(model, "fp8", "fp8")
    x, graph = torch.randn(2, 3, 160).to(real_card.device, torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            y = model(x)
        x.normal_()
        graph.replay()

        assert torch.equal(y, model(x))
