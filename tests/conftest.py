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


# With no GPU, these alone also run in Triton's interpreter, which is slow.
INTERPRETED = (
    "test_fuses",
    "test_accumulates_in_place",
    "test_awkward_sizes",
    "test_batched_products",
    "test_batches_broadcast_as_in_torch",
    "test_fed_back_along_rows",
    "test_nan_and_infinity",
    "test_nothing_is_written_beside_out",
    "test_one_column_of_each_row",
    "test_operand_orders",
    "test_outputs_and_captures_of_any_dtype",
    "test_square_blocks",
    "test_tables_indexed_by_row",
    "test_unaligned_views_straight_after_aligned_ones",
)


def pytest_addoption(parser):
    parser.addoption(
        "--interpret-all", action="store_true", help="with no GPU, run every Triton test in its interpreter"
    )


def pytest_configure(config):
    os.environ["GEMMSMITH_WATCHDOG"] = "1"
    torch.set_num_threads(1)
    if not hasattr(config, "workerinput") and "GEMMSMITH_CACHE_DIR" not in os.environ:  # workers inherit it
        folder = tempfile.TemporaryDirectory(prefix="gemmsmith-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["GEMMSMITH_CACHE_DIR"] = folder.name
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(os.environ["GEMMSMITH_CACHE_DIR"], "triton"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def pytest_collection_modifyitems(config, items):
    if torch.cuda.is_available() or config.getoption("--interpret-all"):
        return

    def is_left_out(item):
        backend = item.callspec.params.get("machine") if hasattr(item, "callspec") else None
        return backend == "triton" and item.originalname not in INTERPRETED

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture(params=["hopper", "triton", "torch"])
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
