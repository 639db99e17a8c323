"""The examples on the manual's pages run, in order, with no warning of ours."""

import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"


@pytest.mark.filterwarnings("error::gemmsmith.FusionWarning", "error::gemmsmith.RetraceWarning")
@pytest.mark.parametrize(
    "page", ["epilogues.md", "training.md", "experts.md", "quantization.md", "models.md", "moving.md", "../README.md"]
)
@pytest.mark.usefixtures("device")
def test_a_pages_examples_pass_their_own_checks(page, tmp_path):
    if page == "models.md":
        pytest.importorskip("transformers")
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    script = tmp_path / "page.py"
    script.write_text("\n".join(examples), encoding="utf-8")

    assert runpy.run_path(str(script))["y"].isfinite().all()
