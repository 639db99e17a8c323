"""The same tests run on a Hopper GPU where there is one, and otherwise on the CPU, with kernels emulated."""

import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("harness")

from harness import ON_HOPPER, Machine  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    os.environ["GEMMSMITH_WATCHDOG"] = "1"
    torch.set_num_threads(1)
    if not hasattr(config, "workerinput") and "GEMMSMITH_CACHE_DIR" not in os.environ:  # workers inherit it
        folder = tempfile.TemporaryDirectory(prefix="gemmsmith-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["GEMMSMITH_CACHE_DIR"] = folder.name


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(params=["hopper", "torch"])
def machine(request):
    with Machine(request.param) as ready:
        yield ready


@pytest.fixture
def hopper():
    with Machine("hopper") as ready:
        yield ready


@pytest.fixture
def plain():
    with Machine("torch") as ready:
        yield ready


@pytest.fixture
def gpu(hopper):
    if not ON_HOPPER:
        pytest.skip("needs a Hopper GPU")
    return hopper
