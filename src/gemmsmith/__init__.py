"""Matrix products with any PyTorch function fused in."""

from gemmsmith._errors import EpilogueError, FusionWarning, RetraceWarning

__version__ = "0.1.0"
__all__ = ["EpilogueError", "FusionWarning", "RetraceWarning"]
