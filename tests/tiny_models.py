"""Random transformers models, as small as every named format allows."""

import pytest
import torch

SIZES = {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 64}
SIZES |= {"intermediate_size": 128, "num_key_value_heads": 1, "initializer_range": 0.1}
SIZES |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
KINDS = {
    "llama": SIZES,
    "gpt2": {"vocab_size": 96, "n_embd": 128, "n_layer": 1, "n_head": 2, "n_inner": 256, "n_positions": 64}
    | {"bos_token_id": None, "eos_token_id": None, "initializer_range": 0.1},
    "qwen3_moe": SIZES | {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2},
    "mixtral": SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2, "layer_types": ["full_attention"]},
    "llama4_text": SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size_mlp": 128},
    "granitemoe": SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "hunyuan_v1_moe": SIZES | {"num_experts": 4, "moe_topk": 2},
}


def tiny(kind, dtype=torch.float32, device="cpu", **changes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **KINDS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.to(device).eval()


def tokens(device="cpu"):
    return torch.randint(96, (2, 7), generator=torch.Generator().manual_seed(1)).to(device)


def dequantized(model, original):
    """`original`, with its stock layers, given the values of `model`'s weights."""
    values = {name: t.dequantize() if hasattr(t, "codes") else t for name, t in model.state_dict().items()}
    original.load_state_dict(values)
    return original


def error(near, exact):
    return ((near.double() - exact.double()).norm() / exact.double().norm()).item()
