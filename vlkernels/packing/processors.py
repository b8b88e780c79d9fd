"""Float pixels as they are kept between sampling and the update."""

import torch


def kept_pixels(pixels: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In the dtype that the tower would cast them to, and fit for autograd: a trainer may encode in inference mode."""
    with torch.inference_mode(False):
        return pixels.to(dtype, copy=pixels.is_inference())
