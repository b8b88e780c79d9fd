"""Telling which library a model is of."""

from torch import nn

from vlkernels.backends.megatron.backend import MegatronBackend
from vlkernels.backends.megatron.runner import find_runner
from vlkernels.backends.protocol import ModelBackend


def backend_of(model: nn.Module) -> ModelBackend:
    """Return the backend of a model as the trainer holds it. Of Megatron's list of chunks, pass one."""
    if isinstance(model, list) or find_runner(model):
        return MegatronBackend(model)
    from vlkernels.backends.transformers.backend import TransformersBackend  # Megatron does without Accelerate

    return TransformersBackend(model, "a trainer's pack")
