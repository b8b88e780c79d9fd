"""Prompts, counts and comparisons that the tests of sampling share."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch

from tests.support.models import image, prompt, video
from vlkernels.generation.decoding import Decoder

SOME_STOPS = range(0, 256, 7)


@cache
def varied_prompts():
    """Two questions on one video, with another video between them; an image; text; and the start of that text."""
    text = prompt(text="No pixels here, but enough words to fill some pages.")
    start = {"input_ids": text["input_ids"][:, :32]}
    return [prompt(video(10)), prompt(video(4, seed=1)), prompt(video(10), text="Why?"), prompt(image()), text, start]


def as_lists(group):
    return [tokens.tolist() for tokens in group.tokens]


def assert_same_samples(groups, expected):
    assert list(map(as_lists, groups)) == list(map(as_lists, expected))
    assert [group.stopped for group in groups] == [group.stopped for group in expected]
    torch.testing.assert_close([g.logprobs for g in groups], [g.logprobs for g in expected], atol=1e-4, rtol=0)


@contextmanager
def counting_steps():
    """Gives the number of running samples at each decoding step."""
    steps, logits = [], Decoder.logits
    with mock.patch.object(Decoder, "logits", lambda self: steps.append(len(self._batch.running)) or logits(self)):
        yield steps
