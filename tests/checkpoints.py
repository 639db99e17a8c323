"""Writes tiny checkpoints of random codes in each outside format, and says what weights they stand for."""

import functools
import json
from dataclasses import dataclass

import torch
from tiny_models import tiny

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
# No layer is square, and 192 is a block and a half.
SIZES = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 192}


def words(fields, bits, order=None):
    """Packs the last axis into int32, lowest field first."""
    each = 32 // bits
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % each)).unflatten(-1, (-1, each))
    return (fields[..., order or list(range(each))] << torch.arange(0, 32, bits)).sum(-1).int()


def spread(per_block, shape, block, groups=None):
    rows, columns = (torch.arange(n) // (n if size == -1 else size) for n, size in zip(shape, block, strict=True))
    return per_block.double()[rows][:, columns if groups is None else groups]


def blocks(shape, block):
    return [1 if size == -1 else -(-n // size) for n, size in zip(shape, block, strict=True)]


def random_scales(sizes, dtype, around):
    return ((torch.rand(sizes) + 0.5) * around).to(dtype)


def integers(shape, bits, block, symmetric, reordered, dtype):
    """Unsigned codes and zero points, scales, each column's group, and the values."""
    codes, sizes = torch.randint(2**bits, shape), blocks(shape, block)
    zeros = torch.full(sizes, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, sizes)
    scales = random_scales(sizes, dtype, 0.2 / 2**bits)
    groups = torch.arange(shape[1]) // (shape[1] if block[1] == -1 else block[1])
    if reordered:  # the same for a gate and its up, which see one input
        groups = groups[torch.randperm(shape[1], generator=torch.Generator().manual_seed(shape[1]))]
    values = (codes - spread(zeros, shape, block, groups)) * spread(scales, shape, block, groups)
    return codes, zeros, scales, groups.int(), values


def fp8_codes(shape, block, dtype=torch.float32):
    codes, scales = torch.randn(shape).to(E4M3), random_scales(blocks(shape, block), dtype, 0.1)
    return codes, scales, codes.double() * spread(scales, shape, block)


def fp4_codes(shape):
    codes = torch.randint(16, shape)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), E2M1[codes]


def nvfp4_codes(shape):
    (codes, values), scales = fp4_codes(shape), random_scales(blocks(shape, (1, 16)), E4M3, 100)
    return codes, scales, values * spread(scales, shape, (1, 16))


def powers(shape):
    scales = torch.randint(120, 124, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    return scales, (2.0 ** (scales.double() - 127)).repeat_interleave(32, -1)


def ct_config(layout, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": layout, "quantization_status": "compressed"}
    return config | {"ignore": ["lm_head"], "config_groups": {"group_0": group}}


def ct_args(kind, bits, block, **others):
    strategy = {(-1, -1): "tensor", (1, -1): "channel"}.get(block, "group" if block[0] == 1 else "block")
    sizes = {"group": {"group_size": block[1]}, "block": {"block_structure": list(block)}}.get(strategy, {})
    return {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True, "dynamic": False} | sizes | others


def ct_packed(bits=4, block=(1, 32), symmetric=True, reordered=False):
    def write(shape):
        codes, zeros, scales, groups, values = integers(shape, bits, block, symmetric, reordered, torch.bfloat16)
        tensors = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
        tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
        return tensors | ({"weight_g_idx": groups} if reordered else {}), values

    args = ct_args("int", bits, block, symmetric=symmetric, actorder="group" if reordered else "static")
    return ct_config("pack-quantized", args), write


def ct_int(bits=8):
    """With static, asymmetric inputs."""

    def write(shape):
        codes, _, scales, _, values = integers(shape, bits, (1, -1), True, False, torch.bfloat16)
        tensors = {"weight": (codes - 2 ** (bits - 1)).char(), "weight_scale": scales}
        return tensors | {"input_scale": torch.tensor([0.0625]), "input_zero_point": torch.tensor([-3]).char()}, values

    inputs = ct_args("int", 8, (-1, -1), symmetric=False)
    return ct_config("int-quantized", ct_args("int", bits, (1, -1)), inputs), write


def ct_fp8(block):
    def write(shape):
        codes, scales, values = fp8_codes(shape, block, torch.bfloat16)
        return {"weight": codes, "weight_scale": scales.flatten() if block == (-1, -1) else scales}, values

    return ct_config("naive-quantized", ct_args("float", 8, block)), write


def ct_nvfp4():
    def write(shape):
        (codes, scales, values), outer = nvfp4_codes(shape), 2.0 ** torch.randint(11, 14, (1,))
        return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": outer}, values / outer

    return ct_config("nvfp4-pack-quantized", ct_args("float", 4, (1, 16), strategy="tensor_group")), write


def ct_mx(bits):
    def write(shape):
        (codes, values), (scales, factors) = fp4_codes(shape), powers(shape)
        if bits == 4:
            return {"weight_packed": codes, "weight_scale": scales}, values * factors
        return {"weight": values.to(E4M3), "weight_scale": scales}, values * factors

    layout = "mxfp4-pack-quantized" if bits == 4 else "mxfp8-quantized"
    return ct_config(layout, ct_args("float", bits, (1, 32), scale_dtype="torch.uint8")), write


def deepseek(block=(128, 128)):
    def write(shape):
        codes, scales, values = fp8_codes(shape, block)
        return {"weight": codes, "weight_scale_inv": scales}, values

    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": list(block)}, write


def modelopt(algorithm):
    def write(shape):
        if algorithm == "FP8":
            codes, scale, values = fp8_codes(shape, (-1, -1))
            return {"weight": codes, "weight_scale": scale[0, 0], "input_scale": torch.tensor(0.03125)}, values
        (codes, scales, values), outer = nvfp4_codes(shape), 0.5 ** torch.randint(11, 14, ())
        tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": outer}
        return tensors | {"input_scale": torch.tensor(2.0**-8)}, values * outer

    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}, write


def gptq(bits=4, size=32, symmetric=False, reordered=False, version="gptq"):
    def write(shape):
        codes, zeros, scales, groups, values = integers(shape, bits, (1, size), symmetric, reordered, torch.float16)
        held = (zeros.T - int(version == "gptq")) % 2**bits
        tensors = {"qweight": words(codes, bits).T, "qzeros": words(held, bits), "scales": scales.T, "g_idx": groups}
        return tensors, values

    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": symmetric, "desc_act": reordered}
    return config | {"checkpoint_format": version}, write


def awq(size=32):
    def write(shape):
        codes, zeros, scales, _, values = integers(shape, 4, (1, size), False, False, torch.float16)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}, values

    return {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True, "version": "GEMM"}, write


@dataclass
class Checkpoint:
    config: dict
    tensors: dict
    values: dict  # by the model's names, and as it holds them

    def save(self, folder, shards=1):
        from safetensors.torch import save_file

        folder.mkdir(exist_ok=True, parents=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        files = [f"part-{shard}.safetensors" for shard in range(shards)] if shards > 1 else ["model.safetensors"]
        places = {name: files[place % shards] for place, name in enumerate(self.tensors)}  # layers span shards
        for file in files:
            own = {name: tensor.contiguous().clone() for name, tensor in self.tensors.items() if places[name] == file}
            save_file(own, folder / file)
        if shards > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        return folder


@functools.cache
def _dense(kind, changes):
    model = tiny(kind, **dict(changes))
    model.config.architectures = [type(model).__name__]
    return model.config.to_json_string(), model.state_dict()


def checkpoint(scheme=None, kind="llama", **changes):
    """Of an fp32 model, with all the matrices in its layers but the routers quantized by `scheme`."""
    sizes = {} if kind == "gpt2" else SIZES | ({"moe_intermediate_size": 192} if kind == "qwen3_moe" else {})
    config, state = _dense(kind, tuple((sizes | changes).items()))
    made = Checkpoint(json.loads(config), {}, dict(state))
    if scheme is not None:
        made.config["quantization_config"] = json.loads(json.dumps(scheme[0]))

    def store(layer, weight):
        tensors, values = ({"weight": weight}, weight) if scheme is None else scheme[1](tuple(weight.shape))
        made.tensors |= {f"{layer}.{part}": tensor for part, tensor in tensors.items()}
        return values.float()

    roles = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
    roles = {"gate_up_proj": ["w1", "w3"], "down_proj": ["w2"]} if kind == "mixtral" else roles
    for name, tensor in state.items():
        key = name.replace(".mlp.", ".block_sparse_moe.") if kind == "mixtral" else name
        owner, _, part = key.rpartition(".")
        if tensor.ndim == 3 and kind != "gpt_oss":
            halves = [zip(roles[part], expert.chunk(len(roles[part])), strict=True) for expert in tensor]
            experts = [[store(f"{owner}.{e}.{role}", half) for role, half in own] for e, own in enumerate(halves)]
            made.values[name] = torch.stack([torch.cat(expert) for expert in experts])
        elif part == "weight" and kind == "gpt2" and ".c_" in name and scheme is not None:
            made.values[name] = store(owner, tensor.T).T
        elif part == "weight" and owner.endswith("_proj") and kind != "gpt2":
            made.values[name] = store(owner, tensor)
        elif name != "lm_head.weight" or not made.config["tie_word_embeddings"]:
            made.tensors[key] = tensor
    return made


def gpt_oss():
    made = checkpoint(kind="gpt_oss")
    made.config["quantization_config"] = {"quant_method": "mxfp4"}
    for name in [name for name, tensor in made.tensors.items() if tensor.ndim == 3]:
        shape = made.tensors.pop(name).mT.shape
        (codes, values), (scales, factors) = fp4_codes(shape), powers(shape)
        made.tensors |= {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales}
        made.values[name] = (values * factors).float().mT
    return made
