"""Inductor runs a product's kernels as they are: with dynamic shapes, in CUDA graphs and from its cache."""

import contextlib
import subprocess
import sys
from unittest import mock

import fresh
import pytest
import torch
from test_compile import EPILOGUES, assert_same, assert_trains_alike, compiled, results_and_gradients, swiglu, trained

import gemmsmith as gs

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_trains_with_changing_rows_and_floats(device, mode):
    def mlp(x, up, down, scale):
        return gs.linear(gs.linear(x, up, swiglu), down, lambda acc: acc.tanh() * scale)

    fast = torch.compile(mlp, fullgraph=True, dynamic=True, mode=mode)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for step, rows in enumerate((40, 40, 40, 40, 9)):
            shapes = (rows, 64), (256, 64), (48, 128)
            inputs = trained(*(torch.randn(shape, device=device).div(4).bfloat16() for shape in shapes))
            torch.compiler.cudagraph_mark_step_begin()
            assert_trains_alike(fast, mlp, *inputs, 0.5 + step)


@pytest.mark.filterwarnings("ignore::gemmsmith.FusionWarning")
@pytest.mark.parametrize("name", ["swiglu", "square sum", "norm", "largest", "views", "function"])
def test_inductor_runs_the_kernels_under_autocast(real_card, name):
    def layer(x, w, r):
        with torch.autocast("cuda", torch.bfloat16):
            return real_card.linear(x, w, EPILOGUES[name], r)

    fast = compiled(layer, "inductor")
    for rows in (200, 77):
        inputs = trained(*real_card.operands(rows, 128, 72, torch.float32), real_card.randn(rows, 128))
        torch._dynamo.mark_dynamic(inputs[0], 0)
        torch._dynamo.mark_dynamic(inputs[2], 0)
        assert_trains_alike(fast, layer, *inputs)


def test_reduce_overhead_replays_the_kernels_from_a_cuda_graph(real_card):
    def mlp(x, up, down):
        return real_card.linear(real_card.linear(x, up, swiglu), down, torch.tanh)

    fast = compiled(mlp, "inductor", mode="reduce-overhead")
    for step in range(5):
        inputs = trained(*real_card.operands(200, 256, 64), real_card.randn(48, 128, scale=0.1))
        want = results_and_gradients(mlp, *inputs)
        torch.compiler.cudagraph_mark_step_begin()
        with mock.patch.object(real_card.launcher, "__call__", None) if step == 4 else contextlib.nullcontext():
            assert_same(results_and_gradients(fast, *inputs), want)


@pytest.mark.thorough
def test_a_cached_graph_runs_in_a_new_process(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import gc
gc.disable()  # it would take a third of the imports' time
import torch, gemmsmith as gs
from torch._dynamo.utils import counters

def layer(x, w):
    return gs.linear(x, w, lambda acc: acc.relu() + x)

x, w = torch.randn(2, 8, 8).unbind()
assert torch.equal(torch.compile(layer, fullgraph=True)(x, w), layer(x, w))
print(counters["inductor"]["fxgraph_cache_hit"])
""")
    fresh.run(script)

    second = subprocess.run([sys.executable, script], capture_output=True, text=True)  # with a hash seed of its own

    assert (second.returncode, second.stdout.strip()) == (0, "1"), second.stderr
