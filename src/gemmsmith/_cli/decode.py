"""`bench --decode`: races a random Llama with quantized weights against the stock one, a token at a time."""

import argparse
import copy
import json
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith import _timing as timing
from gemmsmith._cli import machine
from gemmsmith._cli.case import DTYPES, Shape
from gemmsmith._cli.errors import UsageError
from gemmsmith._models.extra import import_transformers
from gemmsmith._models.report import Noise, in_units

_LLAMA_8B = Shape(32, 4096, 14336)
_VOCABULARY = 128256  # at that width. It shrinks with the width, as the number of heads does
_HEAD, _QUERIES_PER_KEY = 128, 4
_CONTEXT = 256
_LEAST_SQNR = 12.0  # rounding to 16 bits leaves far more, and a wrong product nothing
_OTHER_OPTIONS = "epilogue arg bias out_dtype x_format backend fast_math config backward loss moe batch_invariant chart"


class _Decoder:
    """Greedy decoding of one sequence, whose state stays on the device. It is its own cache, which wraps around."""

    def __init__(self, model: Any, mode: str | None, backend: str = "inductor") -> None:
        config, device = model.config, model.device
        shape = config.num_hidden_layers * 2, 1, config.num_key_value_heads, _CONTEXT, _HEAD
        filled = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        self.cache = [tensor.to(device, model.dtype, copy=True) for tensor in filled]
        self.token = torch.zeros(1, 1, dtype=torch.int64, device=device)
        self.position = torch.full((1,), _CONTEXT // 2, device=device)
        self.model = model
        self.step: Callable[[], Tensor] = self._step
        if mode:
            self.step = torch.compile(self._step, backend=backend, mode=mode, fullgraph=True, dynamic=False)

    def __call__(self, inputs: None) -> Tensor:
        return self.step()

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        kept_keys, kept_values = self.cache[2 * layer : 2 * layer + 2]
        return kept_keys.index_copy_(2, self.position, keys), kept_values.index_copy_(2, self.position, values)

    def _step(self) -> Tensor:
        seen = torch.arange(_CONTEXT, device=self.position.device).view(1, 1, 1, -1) <= self.position
        # Releases of transformers differ in their name for the cache.
        logits: Tensor = self.model(self.token, seen, self.position[None], self).logits
        self.token.copy_(logits.argmax(-1))
        self.position.copy_((self.position + 1) % _CONTEXT)
        return logits


def run(args: argparse.Namespace, device: torch.device, mode: str | None) -> int:
    shape, format = _shape(args), args.weight_format or "int4"
    stock = _llama(shape, DTYPES[args.dtype], device)
    ours = copy.deepcopy(stock)
    report = gs.quantize_(ours, format)
    stock.load_state_dict(ours.state_dict())  # the dequantized values
    decoders = {args.dtype: _Decoder(stock, mode), format: _Decoder(ours, mode, "gemmsmith")}

    noise = Noise()
    noise.add(*(decoder.step() for decoder in decoders.values()))
    if not noise.sqnr >= _LEAST_SQNR:
        print(f"gemmsmith bench: {format} gave a WRONG result: its logits have {noise.sqnr:.1f} dB", file=sys.stderr)
        return 1
    times = timing.race(decoders, [None], device)

    rates = {name: 1e6 / time for name, time in times.items()}
    how = ("compiled" if mode else "eager") + ", in a CUDA graph" * (device.type == "cuda")
    print(f"Decoding one sequence on {machine.device_name(device)}, {how}, with a cache of {_CONTEXT} tokens")
    print(f"A random Llama of {shape.m} layers, width {shape.n} and inner width {shape.k}\n")
    for (name, rate), nbytes in zip(rates.items(), (report.original_nbytes, report.nbytes), strict=True):
        print(f"{name:<12}{in_units(nbytes):>11}{rate:>10.1f} tokens/s{rate / rates[args.dtype]:>7.2f}x")
    if args.json:
        setting = {"device": machine.device_name(device), "versions": machine.versions(), "method": how}
        found = {"shape": f"{shape.m}x{shape.n}x{shape.k}", "tokens_per_second": rates}
        args.json.write_text(json.dumps({**setting, **found}, indent=2))
    return 0


def _shape(args: argparse.Namespace) -> Shape:
    for name in _OTHER_OPTIONS.split():
        if getattr(args, name):
            raise UsageError(f"--decode does not take --{name.replace('_', '-')}")
    shapes: list[Shape] = args.shapes or [_LLAMA_8B]
    shape, *others = shapes
    if others or shape.batch or shape.n % _HEAD or args.layout != "nt":
        raise UsageError(f"--decode takes no --layout, and one shape: layers x a multiple of {_HEAD} x inner width")
    return shape


def _llama(shape: Shape, dtype: torch.dtype, device: torch.device) -> Any:
    transformers, heads = import_transformers("--decode"), shape.n // _HEAD
    config = transformers.LlamaConfig(
        vocab_size=_VOCABULARY * shape.n // _LLAMA_8B.n,
        num_hidden_layers=shape.m,
        hidden_size=shape.n,
        intermediate_size=shape.k,
        num_attention_heads=heads,
        num_key_value_heads=heads if heads % _QUERIES_PER_KEY else heads // _QUERIES_PER_KEY,
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
