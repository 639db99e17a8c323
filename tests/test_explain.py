"""What `explain` says of a plan and of its backward."""

import pytest
import torch
import torch.nn.functional as F
from epilogues import swiglu
from gradient_checks import BF16
from test_fusion import K, M, N

import gemmsmith as gs

pytestmark = [pytest.mark.filterwarnings("error::gemmsmith.RetraceWarning"), pytest.mark.usefixtures("values_only")]


def test_explain_shows_what_is_saved_and_the_backward():
    x, w = (torch.empty(shape, dtype=BF16, device="meta", requires_grad=True) for shape in [(M, K), (N, K)])

    report = gs.explain(gs.linear, x, w, swiglu)

    assert [kernel.stage for kernel in report.kernels] == ["forward", "backward", "backward", "backward"]
    for words in (f"{2 * M * N} bytes beyond", "silu_backward", f"The gradient of weight: M={N}, N={K}, K={M}"):
        assert words in str(report)
    with torch.no_grad():
        assert "backward" not in str(gs.explain(gs.linear, x, w, swiglu))


def test_explain_numbers_the_plan_as_it_does_the_analysis():
    x, w = (torch.empty(n, 64, dtype=BF16, device="meta") for n in (256, 512))
    text = str(gs.explain(gs.linear, x, w, lambda acc: acc.view(256, 8, 64).softmax(-1).cumsum(-1)))

    assert "%2 is stored" in text
    assert "= cumsum(%2, 2)" in text
    assert "PyTorch computes %3." in text


def test_explain_says_how_to_fold_a_norm():
    x, w = (torch.empty(shape, dtype=BF16, device="meta") for shape in [(M, K), (4096, K)])

    assert "fold it into the next product" in str(gs.explain(gs.linear, x, w, lambda acc: F.rms_norm(acc, (4096,))))


def test_explain_refuses_an_out_that_overlaps_an_operand(device):
    for x in (torch.ones(8, 8, device=device), torch.ones(8, 8, device="meta")):
        with pytest.raises(ValueError, match="out overlaps x"):
            gs.explain(gs.linear, x, torch.ones_like(x), out=x.T)
