"""DTensors, `parallelize_module` and FSDP2 give one process's values and gradients. The cases are in ranks.py."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fresh
import pytest
import torch

import gemmsmith as gs

RANKS = Path(__file__).parent / "ranks.py"
QUICK = [
    "rows_and_columns_stay_where_they_are",
    "a_sharded_depth_is_summed_before_the_epilogue",
    "acc_crosses_ranks_unrounded",
    "columns_are_gathered_only_where_shards_meet",
    "an_epilogue_sees_the_whole_tensors_sizes_and_positions",
    "a_rank_may_have_no_rows",
    "random_placements_give_one_processs_values",
    "a_mesh_of_two_dimensions_cuts_two_axes",
    "the_other_dense_products_take_them",
    "the_loss_counts_every_ranks_rows",
    "groups_and_experts_are_gathered",
    "a_gradient_of_the_users_own_is_kept",
    "later_calls_see_new_captures_and_placements",
    "out_autocast_and_quantized_results_work",
    "misuse_is_named",
    "parallelize_module_gives_one_processs_gradients",
    "sequences_may_be_sharded_between_layers",
    "fsdp_gives_one_processs_gradients",
    "quantized_weights_stay_quantized",
    "fsdp_composes_with_tensor_parallelism",
    "a_compiled_product_stays_on_its_shards",
]
THOROUGH = [
    (2, "dense_products_compile"),
    (2, "the_other_products_compile"),
    (2, "a_compiled_product_takes_new_sizes_and_numbers"),
    (2, "parallel_models_compile"),
    (4, "many_random_placements"),
    (4, "a_mesh_of_two_dimensions_cuts_two_axes"),
    (4, "fsdp_composes_with_tensor_parallelism"),
]


def faults(folder, ranks, cases):
    """What went wrong in each case, on any rank. The ranks are gloo's, on the CPU, and meet through a file."""

    def rank(number):
        return json.loads(fresh.run(RANKS, str(folder / "store"), str(number), str(ranks), *cases).splitlines()[-1])

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(ranks) as pool:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        reports = list(pool.map(rank, range(ranks)))
    return {case: "\n".join(report[case] for report in reports if report[case]) for case in cases}


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return faults(tmp_path_factory.mktemp("ranks"), 2, QUICK)


@pytest.mark.parametrize("case", QUICK)
def test_on_two_ranks(two_ranks, case):
    assert not two_ranks[case], two_ranks[case]


@pytest.mark.thorough
@pytest.mark.parametrize(("ranks", "case"), THOROUGH)
def test_on_ranks_of_its_own(tmp_path, ranks, case):
    fault = faults(tmp_path, ranks, [case])[case]

    assert not fault, fault


def test_a_product_with_no_terms_runs_its_epilogue_on_an_unrounded_bias(device):
    """A sum over ranks reaches its epilogue so, on a GPU too."""
    acc = torch.full((3, 5), 257.0, device=device, requires_grad=True)
    a, b = (torch.empty(shape, dtype=torch.bfloat16, device=device) for shape in ((3, 0), (0, 5)))

    y = gs.matmul(a, b, lambda acc: (acc - 256) * 3, bias=acc)
    y.sum().backward()

    assert y.dtype == torch.bfloat16 and (y == 3).all() and (acc.grad == 3).all()


@pytest.mark.thorough
def test_the_example_runs_under_torchrun():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    example = RANKS.parent.parent / "examples" / "tensor_parallel.py"
    local = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}

    done = subprocess.run(
        [*command, "--nproc-per-node=2", example], env=os.environ | local, capture_output=True, text=True, timeout=200
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("2 ranks on cpu") and done.stdout.endswith("OK\n")
