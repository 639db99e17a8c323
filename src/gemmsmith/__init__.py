"""Matrix products with any PyTorch function fused in. Only the names in `__all__` are public."""

from gemmsmith import _operators, _registration  # noqa: F401 (they register rules, and the compile back end)
from gemmsmith._checkpoints.entry import from_pretrained
from gemmsmith._errors import CheckpointError, EpilogueError, FusionWarning, RetraceWarning, TableError
from gemmsmith._explain.entry import explain
from gemmsmith._flex import flex_gemm
from gemmsmith._formats import Format
from gemmsmith._grouped import grouped_matmul, per_group
from gemmsmith._invariance import batch_invariant
from gemmsmith._loss import linear_cross_entropy
from gemmsmith._models.quantize import quantize_
from gemmsmith._models.save import save_pretrained
from gemmsmith._moe.entry import moe
from gemmsmith._products import linear, matmul, mm_plus_mm
from gemmsmith._quantized.entry import quantize
from gemmsmith._quantized.tensor import QuantizedTensor
from gemmsmith._tables.scope import record, use_table
from gemmsmith._tables.table import Table
from gemmsmith._tables.workload import Workload
from gemmsmith._tuner.offline import tune

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "EpilogueError",
    "Format",
    "FusionWarning",
    "QuantizedTensor",
    "RetraceWarning",
    "Table",
    "TableError",
    "Workload",
    "batch_invariant",
    "explain",
    "flex_gemm",
    "from_pretrained",
    "grouped_matmul",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "mm_plus_mm",
    "moe",
    "per_group",
    "quantize",
    "quantize_",
    "record",
    "save_pretrained",
    "tune",
    "use_table",
]
