"""A call that fails for want of memory, of a compiler or of a folder spoils nothing for the next."""

import errno
import itertools
import os
import warnings
from unittest import mock

import pytest
import torch
from epilogues import swiglu
from harness import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import gemmsmith as gs
from gemmsmith._backends.hopper import nvrtc
from gemmsmith._backends.triton import compiler
from gemmsmith._backends.triton.folder import with_any_folder
from gemmsmith._bounded import Bounded


class OutOfMemoryAfter(TorchDispatchMode):
    """Lets so many ops make a real tensor."""

    def __init__(self, count):
        super().__init__()
        self.left = count

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_meta and not op.is_view:
            self.left -= 1
            if self.left < 0:
                raise torch.OutOfMemoryError("out of memory")
        return result


@pytest.mark.thorough
def test_the_next_step_is_right_whichever_allocation_failed(machine, values_only):
    x, w, gain = (t.requires_grad_() for t in (*machine.operands(20, 64, 16), machine.randn(32)))

    def step(scale):
        y = machine.linear(x, w, lambda acc: swiglu(acc) * gain * scale)
        return y, *torch.autograd.grad(y, (x, w, gain), y.detach())

    want = step(1.0)
    for count in itertools.count():
        scale = 2.0 ** (count % 8 + 1)  # with a new number, it is a first call
        try:
            with OutOfMemoryAfter(count):
                step(scale)
            break
        except torch.OutOfMemoryError:
            y, *gradients = step(scale)
            assert torch.equal(y, want[0] * scale)
            assert all(torch.equal(got, plain * scale**2) for got, plain in zip(gradients, want[1:], strict=True))
    assert count > 3


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_the_same_call_works_after_a_failed_compile(card, failure):
    x, w = card.operands(24, 40 + 8 * len(failure.__name__), 64)
    with (
        mock.patch.object(nvrtc if card.backend == "hopper" else compiler, "build", side_effect=failure("no kernel")),
        pytest.raises(failure, match="no kernel"),
    ):
        card.linear(x, w)

    assert_close(card.linear(x, w), x.double() @ w.double().T)


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Ours and Triton's, in a home that is yet to be made."""
    pytest.importorskip("triton")
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path / "home" / "gemmsmith"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "home" / "triton"))
    monkeypatch.setattr(compiler, "_built", Bounded())
    return tmp_path / "home"


def build_launcher():
    """As Triton keeps the module that launches a kernel, which only a GPU's driver builds."""
    from triton.runtime.cache import get_cache_manager

    with open(get_cache_manager("ab").put(b"module", "launcher.so"), "rb") as file:
        return file.read()


def test_a_home_that_refuses_writes_costs_triton_one_warning(folders):
    folders.write_text("a file where a folder should be, which stops even root")
    x = torch.empty(16, 16, dtype=torch.bfloat16, device="meta")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (kernel,) = gs.explain(gs.linear, x, x, backend="triton", target="a100").kernels
        assert with_any_folder(build_launcher, is_reused=True) == b"module"

    assert kernel.registers > 0
    assert ["GEMMSMITH_CACHE_DIR" in str(warning.message) for warning in caught] == [True]
    assert os.environ["TRITON_CACHE_DIR"] == str(folders / "triton")


def test_tritons_own_folder_is_named_once_when_it_is_full(folders, monkeypatch):
    def replace(source, target, real=os.replace):
        if target.startswith(str(folders)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)

    with pytest.warns(RuntimeWarning, match="triton .No space left.*TRITON_CACHE_DIR") as caught:
        assert [with_any_folder(build_launcher, is_reused=True) for _ in range(2)] == [b"module"] * 2
    assert len(caught) == 1
