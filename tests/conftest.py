"""The same tests run on a Hopper GPU where there is one, and otherwise on the CPU, with kernels emulated."""

import gc
import os
import tempfile
import warnings

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite(
    "harness", "gradient_checks", "captured", "grouped_checks", "experts", "quantized_checks", "random_products"
)

from harness import ON_HOPPER, Machine  # noqa: E402
from quantized_checks import lowered_for_torch  # noqa: E402

import gemmsmith as gs  # noqa: E402
from gemmsmith._backends.hopper import choose  # noqa: E402
from gemmsmith._quantized import convert  # noqa: E402
from gemmsmith._target import Target  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# With no GPU, only the tests whose names hold one of these also run in Triton's interpreter, which is slow.
INTERPRETED = (
    *("all captures", "transposed capture", "per sequence", "interleaved gate, saved", "triton-stack", "triton-rope"),
    *("uneven split", "residual and scale", "sum of a slice", "columns of a cat", "groups of 12", "gate in blocks"),
    *("attention inputs", "a short row", "triton-4 rows", "fed_back_along_rows", "square_blocks", "nan_and_infinity"),
    *("one_column_of_each_row", "tables_indexed_by_row", "captures_of_any_dtype", "accumulates_in_place"),
    *("a_layer_of_experts", "their_gradient_with_no_copy"),
    *("awkward_sizes", "batches_broadcast", "nothing_is_written_beside", "operand_orders", "unaligned_views"),
)


def pytest_addoption(parser):
    parser.addoption(
        "--interpret-all", action="store_true", help="with no GPU, interpret, emulate and compile every test's kernels"
    )
    parser.addoption(
        "--soak", type=int, metavar="COUNT", help="how many random products test_soak.py draws for the Hopper back end"
    )
    parser.addoption(
        "--backend",
        choices=["triton"],  # Hopper's kernels take no fp32, and a usual run covers the other two
        help="run every test that uses a device on this back end, but for those tied to another",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "backend(name): the test is tied to this back end, whatever its fixtures")
    config.addinivalue_line(
        "markers",
        "thorough(argument=[values], ...): its kernels run only on a GPU, or with --interpret-all. "
        "With arguments, that holds for the cases that have one of the values for each",
    )
    os.environ["GEMMSMITH_WATCHDOG"] = "1"
    torch.set_num_threads(1)
    if not hasattr(config, "workerinput") and "GEMMSMITH_CACHE_DIR" not in os.environ:  # workers inherit it
        folder = tempfile.TemporaryDirectory(prefix="gemmsmith-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["GEMMSMITH_CACHE_DIR"] = folder.name
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(os.environ["GEMMSMITH_CACHE_DIR"], "triton"))


def pytest_collection_finish(session):
    """The collector would spend a tenth of Python's time on walking what PyTorch and pytest keep for good."""
    gc.collect()
    gc.freeze()
    session.config.add_cleanup(gc.unfreeze)  # or Triton's bindings report leaks at exit
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def frugal():
    """Workers share one card, which fills up if each keeps what its largest test took."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        gc.collect()
        torch.cuda.empty_cache()


def backend_of(item, chosen):
    """The back end that a test runs on under `--backend`, or None if it uses no device."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if marker := item.get_closest_marker("backend"):
        return marker.args[0]
    if "hopper" in item.fixturenames:
        return "hopper"
    return params.get("machine") or params.get("real") or (chosen if "chosen_backend" in item.fixturenames else None)


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        if chosen := config.getoption("--backend"):
            return backend_of(item, chosen) != chosen
        if torch.cuda.is_available() or config.getoption("--interpret-all"):
            return False
        params = item.callspec.params if hasattr(item, "callspec") else {}
        backend = params.get("machine")
        for marker in item.iter_markers("thorough"):
            if all(params[name] in values for name, values in marker.kwargs.items()):
                return backend != "torch"
        return backend == "triton" and not any(part in item.name for part in INTERPRETED)

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture
def chosen_backend(request, monkeypatch):
    """With `--backend`, no card counts as a Hopper one, so calls that name no back end run as they do on an A100."""
    if chosen := request.config.getoption("--backend"):
        monkeypatch.setattr(Target, "is_hopper", False)
    return chosen


@pytest.fixture
def device(plain):
    """For calls that name no back end."""
    return plain.device


@pytest.fixture(params=["hopper", "triton", "torch"])
def machine(request, chosen_backend):
    # A larger device takes smaller tiles, which compile faster. `hopper` is the one on which blocks loop over tiles.
    with Machine(request.param, multiprocessors=24) as ready:
        yield ready


@pytest.fixture
def hopper():
    with Machine("hopper") as ready:
        yield ready


@pytest.fixture
def values_only(request, monkeypatch):
    """For tests of what kernels compute. The emulator builds its own binary, so NVRTC and its report wait for a GPU."""
    if not ON_HOPPER and not request.config.getoption("--interpret-all"):
        monkeypatch.setattr(Machine, "compiles", False)
        monkeypatch.setattr(choose, "_compiled", lambda source, task: choose.Kernel(source, None))


@pytest.fixture
def plain(chosen_backend):
    """For tests that hold on any back end, and need no kernel."""
    with Machine(chosen_backend or "torch") as ready:
        yield ready


@pytest.fixture
def card(chosen_backend):
    """For tests that hold on any back end that has kernels. Those that take `hopper` or `gpu` are Hopper's own."""
    with Machine(chosen_backend or "hopper") as ready:
        yield ready


@pytest.fixture
def real_card(card):
    if card.device.type != "cuda":
        pytest.skip("needs a GPU that runs this back end")
    return card


@pytest.fixture
def gpu(hopper):
    if not ON_HOPPER:
        pytest.skip("needs a Hopper GPU")
    return hopper


@pytest.fixture
def decoder():
    """For many calls of quantized operands: they are lowered as for kernels, and then decoded on the CPU."""
    with Machine("torch") as ready, lowered_for_torch():
        ready.backend, ready.device = None, torch.device("cpu")
        yield ready


@pytest.fixture
def lowered(request):
    """As `decoder`, but where there is a GPU its kernels run."""
    if not torch.cuda.is_available():
        return request.getfixturevalue("decoder")
    ready = Machine("torch")
    ready.backend = None
    return ready


@pytest.fixture
def widenings(monkeypatch):
    """The shapes of the quantized tensors that each launch widens."""
    found, real = [], convert.widen_all

    def widen_all(listed, dtype):
        found.append([parts.shape for parts in listed])
        return real(listed, dtype)

    monkeypatch.setattr(convert, "widen_all", widen_all)
    return found


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("error", gs.RetraceWarning)
        yield
