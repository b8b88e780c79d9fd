"""Choosing tokens from logits, in the order of Transformers' `generate`: penalty, temperature, top-k, top-p, min-p."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from vlkernels.generation.options import SamplingOptions, real_number
from vlkernels.layout.limits import whole_number

_ABOVE_ZERO = sys.float_info.min


class Sampler:
    def __init__(self, options: SamplingOptions) -> None:
        self._temperature = real_number(
            options.temperature, "temperature", "a positive number, or 0 for greedy samples", least=0
        )
        self._penalty = real_number(
            options.repetition_penalty, "repetition_penalty", "a positive number, where 1 is none", _ABOVE_ZERO
        )
        top_p = real_number(options.top_p, "top_p", "above 0 and at most 1, where 1 keeps every token", _ABOVE_ZERO, 1)
        self._filters = LogitsProcessorList()
        if options.top_k is not None:
            self._filters.append(TopKLogitsWarper(whole_number(options.top_k, "top_k", least=1)))
        if top_p < 1:
            self._filters.append(TopPLogitsWarper(top_p))
        if options.min_p is not None:
            self._filters.append(MinPLogitsWarper(real_number(options.min_p, "min_p", "from 0 to 1, or None", 0, 1)))

    @property
    def needs_seen_tokens(self) -> bool:
        return self._penalty != 1

    def choose(
        self, logits: Tensor, generators: Sequence[torch.Generator], seen: Tensor | None
    ) -> tuple[list[int], list[float]]:
        """Return each sequence's next token, and its log-prob before the penalty and the filters.

        Logits of NaN give some token with a log-prob of NaN, so that no device-side assert fires.

        Args:
            logits: [sequences, vocabulary].
            generators: one for each sequence.
            seen: [sequences, vocabulary], True at the tokens that the penalty applies to. The new ones are marked.
        """
        logits, temperature = logits.float(), self._temperature or 1.0
        scores = logprobs = (logits / temperature).log_softmax(-1)
        if seen is not None:
            penalised = torch.where(logits < 0, logits * self._penalty, logits / self._penalty)
            scores = torch.where(seen, penalised, logits) / temperature
        if self._temperature:
            scores = self._filters(None, scores) + _gumbel_noise(scores, generators)
        tokens = scores.argmax(-1, keepdim=True)
        if seen is not None:
            seen.scatter_(1, tokens, True)
        chosen = logprobs.gather(1, tokens)
        return tokens[:, 0].tolist(), chosen[:, 0].tolist()


def _gumbel_noise(like: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
    """The largest of the scores plus this noise is a draw from their softmax."""
    noise = torch.empty_like(like)
    for row, generator in zip(noise, generators, strict=True):
        row.exponential_(generator=generator)
    return noise.clamp_(min=torch.finfo(noise.dtype).tiny).log_().neg_()
