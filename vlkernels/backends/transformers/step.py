"""A decoding step: one new token for each of some sequences."""

from collections.abc import Callable

from torch import Tensor
from transformers import PreTrainedModel

from vlkernels.backends.transformers.layer_call import layer_keywords
from vlkernels.runtime.job import Job


class DecodeStep:
    """It reaches the layers as a job does, and they call its `attend` and `recur` as they would the job's.

    Args:
        tokens: [sequences] ids.
        position: [axes, 1], the same for all of them.
        job: the prompt's.
    """

    def __init__(
        self, tokens: Tensor, position: Tensor, attend: Callable[..., Tensor], recur: Callable[..., Tensor], job: Job
    ) -> None:
        self.tokens, self.positions = tokens, position.expand(-1, len(tokens))
        self.attend, self.recur = attend, recur
        self.settings, self.architecture = job.settings, job.architecture


def run_step(decoder: PreTrainedModel, step: DecodeStep) -> Tensor:
    """Run a tuned family's decoder, and return the final hidden states, [sequences, width]."""
    hidden = decoder.embed_tokens(step.tokens[None])
    keywords = layer_keywords(decoder, hidden, step.positions, step)
    for layer in decoder.layers:
        hidden = layer(hidden, **keywords)
    return decoder.norm(hidden.squeeze(0))
