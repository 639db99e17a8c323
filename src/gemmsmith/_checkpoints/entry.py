"""`gemmsmith.from_pretrained`."""

from __future__ import annotations

import os
from typing import Any

import torch


def from_pretrained(folder_or_hub_name: str | os.PathLike[str], device: torch.device | str | int = "cuda") -> Any:
    """Loads a checkpoint as a transformers model in eval mode, with its quantized weights as `QuantizedTensor`s.

    It reads compressed-tensors, fp8, ModelOpt, GPTQ, AWQ, gpt-oss's MXFP4 and dense checkpoints, one layer at a time.
    No code in the folder is run.

    Raises:
        CheckpointError: the checkpoint is damaged, incomplete or of an unknown kind.
    """
    try:
        import transformers  # noqa: F401
    except ImportError as error:
        raise ImportError("from_pretrained needs transformers: pip install 'gemmsmith[transformers]'") from error
    from gemmsmith._checkpoints.load import load

    return load(folder_or_hub_name, torch.device(device))
