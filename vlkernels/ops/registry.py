"""Importing this registers every op in `torch.ops.vlkernels`."""

from vlkernels.ops import add_layer_norm, attention, gelu, logprob, pack_frames, rotary, rows  # noqa: F401
