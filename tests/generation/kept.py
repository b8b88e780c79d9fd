"""An update in waves, and the stock model's on one sample at a time."""

from functools import cache
from unittest import mock

import torch
from torch.nn.functional import pad

import vlkernels as vlk
from tests.support.models import completions, gradients, mixed_groups, prompt, stock_group_logprobs, video


def a_pass_for_each_video():
    return mock.patch("vlkernels.generation.schedule._SHORT_PACK", 0)


@cache
def mixed_case():
    """`mixed_groups`, and a second question on its first video."""
    prompts, groups = mixed_groups()
    return [*prompts, prompt(video(), text="Why?")], [*groups, completions(1, 8, seed=9)]


def weights_for(groups):
    lengths = [len(ids) for group in groups for ids in group]
    return torch.randn((len(lengths), max(lengths, default=0)), generator=torch.Generator().manual_seed(7))


def expected_results(model, prompts, groups):
    model.zero_grad()
    logprobs = stock_group_logprobs(model, prompts, groups)
    (logprobs * weights_for(groups).to(logprobs.device)).sum().backward()
    return {"values": logprobs.detach().cpu(), **gradients(model)}


def kept_results(model, prompts, groups, max_tokens=9, before=None, skip=None):
    """`before` is called with the kept prompts, before the first wave."""
    model.zero_grad()
    weights = weights_for(groups)
    values = torch.zeros_like(weights)
    with vlk.shared_prompts(model, prompts) as kept:
        if before:
            before(kept)
        for wave in kept.waves(groups, skip, max_tokens):
            logprobs = vlk.completion_logprobs(model, kept, wave.completions)
            logprobs = pad(logprobs, (0, weights.shape[1] - logprobs.shape[1]))
            (logprobs * weights[wave.indexes].to(logprobs.device)).sum().backward()
            values[wave.indexes] = logprobs.detach().cpu()
    return {"values": values, **gradients(model)}
