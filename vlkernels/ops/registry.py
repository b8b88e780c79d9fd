"""Importing this registers every op in `torch.ops.vlkernels`."""

from vlkernels.ops import (  # noqa: F401
    add_layer_norm,
    attention,
    delta_net,
    gelu,
    logprob,
    pack_frames,
    rms_norm,
    rotary,
    rows,
    step_lora,
    swiglu,
)
