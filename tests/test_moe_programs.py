"""The programs that use `gs.moe`: the example of expert parallelism, and the benchmark."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gemmsmith._cli import main

EXAMPLE = Path(__file__).parent.parent / "examples" / "expert_parallel.py"


def test_two_gloo_ranks_compute_what_one_process_does():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    local = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}

    done = subprocess.run(
        [*command, "--nproc-per-node=2", EXAMPLE], env=os.environ | local, capture_output=True, text=True, timeout=200
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("2 ranks on cpu")
    assert done.stdout.endswith("OK\n")


def test_bench_finds_that_a_step_saves_under_half_of_what_eager_does(device, tmp_path, capsys):
    line = f"bench --moe 64x64x32 --experts 8 --top-k 2 --backward --no-compile --device {device} --json"

    assert main([*line.split(), str(tmp_path / "out.json")]) == 0

    (case,) = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert case["microseconds"].keys() == {"gemmsmith", "eager"}
    assert 2 * 128 * 64 < case["saved_bytes"]["gemmsmith"] < case["saved_bytes"]["eager"] / 2
    assert "activations saved" in capsys.readouterr().out


@pytest.mark.parametrize("line", ["--top-k 9 --experts 8", "--bias", "64x60x32"])
def test_bench_refuses_a_layer_that_it_cannot_race(line, capsys):
    assert main(["bench", "--moe", *line.split()]) == 2
    assert capsys.readouterr().err.startswith("gemmsmith bench: --")
