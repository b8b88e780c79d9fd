"""LoRA's updates in plain PyTorch."""

import torch
from torch import Tensor


def updates(x: Tensor, downs: Tensor, ups: Tensor, widths: list[int]) -> Tensor:
    """Return each projection's [tokens, width], flattened and laid end to end."""
    padded = x @ downs.mT @ ups.mT  # [projections, tokens, widest]
    return torch.cat([one[:, :width].flatten() for one, width in zip(padded, widths, strict=True)])
