"""Facts about this machine, for `doctor` and for the record of a benchmark."""

import importlib.metadata
import platform
import subprocess

import torch

import gemmsmith as gs
from gemmsmith._backends.hopper import nvrtc
from gemmsmith._backends.triton import compiler as triton


def versions() -> dict[str, str | None]:
    """The version of each part that a result depends on; None for one that is missing."""
    compiler = nvrtc.version()
    return {
        "gemmsmith": gs.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "driver": _driver(),
        "cuda-bindings": _installed("cuda-bindings"),
        "nvrtc": None if compiler is None else "{}.{}".format(*compiler),
        "triton": triton.version(),
    }


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({platform.machine()}, threads: {torch.get_num_threads()})"


def _installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _driver() -> str | None:
    # Asks the driver's own tool, which also answers where torch cannot reach the GPU.
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.partition("\n")[0].strip() or None
