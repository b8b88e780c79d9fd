"""A decoding step: one new token for each of some sequences."""

from collections.abc import Callable

from torch import Tensor
from transformers import PreTrainedModel

from vlkernels.backends.transformers.layer_call import layer_keywords
from vlkernels.packing.architecture import Architecture
from vlkernels.runtime.settings import Settings


class DecodeStep:
    """It reaches the layers as a job does, and they call its `attend` and `recur` as they would the job's.

    Args:
        tokens: [sequences] ids.
        positions: [axes, sequences].
    """

    def __init__(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Callable[..., Tensor],
        recur: Callable[..., Tensor],
        architecture: Architecture,
        settings: Settings,
    ) -> None:
        self.tokens, self.positions, self.attend, self.recur = tokens, positions, attend, recur
        self.architecture, self.settings = architecture, settings


def run_step(decoder: PreTrainedModel, step: DecodeStep) -> Tensor:
    """Run a tuned family's decoder, and return the final hidden states, [sequences, width]."""
    hidden = decoder.embed_tokens(step.tokens[None])
    keywords = layer_keywords(decoder, hidden, step.positions, step)
    for layer in decoder.layers:
        hidden = layer(hidden, **keywords)
    return decoder.norm(hidden.squeeze(0))
