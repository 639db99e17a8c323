"""`gemmsmith.from_pretrained`."""

from __future__ import annotations

import os
from typing import Any

import torch

from gemmsmith._models.extra import import_transformers


def from_pretrained(folder_or_hub_name: str | os.PathLike[str], device: torch.device | str | int = "cuda") -> Any:
    """Loads a checkpoint as a transformers model in eval mode, with its quantized weights as `QuantizedTensor`s.

    It reads compressed-tensors, fp8, ModelOpt, GPTQ, AWQ, gpt-oss's MXFP4 and dense checkpoints, one layer at a time.
    No code in the folder is run.

    Raises:
        CheckpointError: the checkpoint is damaged, incomplete or of an unknown kind.
    """
    import_transformers("from_pretrained")
    from gemmsmith._checkpoints.load import load

    return load(folder_or_hub_name, torch.device(device))
