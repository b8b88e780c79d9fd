"""Small packs for a trainer's small model, which its real budget would hold whole."""

from contextlib import contextmanager
from unittest.mock import patch

from vlkernels.backends.transformers.backend import TransformersBackend
from vlkernels.backends.transformers.kept.budget import KeptBudget
from vlkernels.layout.limits import MAX_TOKENS


@contextmanager
def packs_of(max_tokens, waves=True):
    """Packs are cut as under a budget that allows so many tokens. Kept prompts get as many, and a wave a few rows."""
    limit = (max_tokens or MAX_TOKENS) * waves
    with (
        patch.object(TransformersBackend, "max_tokens", lambda *_: max_tokens),
        patch.object(KeptBudget, "fits", lambda _, passes: sum(one.tokens for one in passes) <= limit),
        patch.object(KeptBudget, "max_wave_tokens", lambda _: limit // 16),
    ):
        yield
