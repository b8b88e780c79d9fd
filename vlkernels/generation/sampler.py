"""Choosing tokens from logits, with the checks on `sample_group`'s options."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from vlkernels.layout.limits import whole_number
from vlkernels.packing.clips import read_integers
from vlkernels.packing.placeholders import Vocabulary


class Sampler:
    def __init__(self, temperature: Any, top_k: Any, top_p: Any, seed: Any, device: torch.device) -> None:
        if not isinstance(temperature, Real) or not 0 <= float(temperature) < math.inf:
            raise ValueError(f"temperature must be a positive number, or 0 for greedy samples; got {temperature!r}")
        if not isinstance(top_p, Real) or not 0 < float(top_p) <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {top_p!r}; 1 keeps every token")
        self._temperature = float(temperature)
        self._filters = LogitsProcessorList()
        if top_k is not None:
            self._filters.append(TopKLogitsWarper(whole_number(top_k, "top_k", least=1)))
        if top_p < 1:
            self._filters.append(TopPLogitsWarper(float(top_p)))
        self._generator = None
        if seed is not None:
            self._generator = torch.Generator(device).manual_seed(whole_number(seed, "seed", least=0, most=2**64 - 1))

    def logprobs(self, logits: Tensor) -> Tensor:
        return (logits.float() / (self._temperature or 1.0)).log_softmax(-1)

    def choose(self, logprobs: Tensor) -> Tensor:
        """[rows] from [rows, vocabulary]. A row of NaN gives some token, so that no device-side assert fires."""
        if self._temperature == 0:
            return logprobs.argmax(-1)
        noise = torch.empty_like(logprobs).exponential_(generator=self._generator)
        return (self._filters(None, logprobs).exp() / noise.clamp_(min=torch.finfo(noise.dtype).tiny)).argmax(-1)


def stop_tokens_of(given: Any, lm: Any, vocabulary: Vocabulary) -> frozenset[int]:
    if given is None:
        given = lm.generation_config.eos_token_id
        return frozenset([] if given is None else [given] if isinstance(given, int) else given)
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, Tensor) else given
    tokens = read_integers(listed, "stop_tokens").ravel()
    vocabulary.check(tokens, "stop_tokens")
    return frozenset(tokens.tolist())
