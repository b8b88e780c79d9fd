"""Gradient accumulation fusion, which Apex and Transformer Engine provide, beside our recomputation."""

from torch import nn

_SWITCHES = ("gradient_accumulation_fusion", "fuse_wgrad_accumulation")  # Megatron's layers, and Transformer Engine's


def unfuse_weight_gradients(recomputed: nn.Module) -> None:
    """Make the module's layers return their weights' gradients to autograd, for DDP to accumulate.

    A fused layer talks to DDP through attributes of the weight that it saved. A recomputed layer gets back a tensor
    without them, and then neither tells DDP that the gradient is in nor gives it one.
    """
    for layer in recomputed.modules():
        for switch in _SWITCHES:
            if vars(layer).get(switch):
                setattr(layer, switch, False)
