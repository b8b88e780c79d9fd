"""What a GPU's memory is spent on."""

from typing import NamedTuple


class MemoryUse(NamedTuple):
    """The bytes of the live tensors at one moment of a step."""

    weights: float = 0.0  # with a reference model's, and FSDP2's gathered copies
    optimizer: float = 0.0  # gradients, fp32 master weights and Adam's moments
    pixels: float = 0.0
    tower: float = 0.0  # its activations, and the features that it hands to the decoder
    decoder: float = 0.0
    logits: float = 0.0
    engine: float = 0.0
