"""Groups for the generic models, and their comparison with the stock model."""

import torch

from instruments.generic_models import generic_prompt
from tests.support.models import assert_same

NAMED = ("llama", "granite", "smolvlm", "internvl", "llava_onevision", "glm4v", "qwen2_vl")


def mixed_groups(name, seed=0):
    """Two videos of one size, a longer one, and text alone."""
    generator = torch.Generator().manual_seed(seed)
    prompts = [generic_prompt(name, seed + n, frames) for n, frames in enumerate((2, 2, 3, 0))]
    lengths = [(5, 9, 1), (4,), (3, 6), (7, 2)]
    return prompts, [[torch.randint(3, 90, (n,), generator=generator) for n in group] for group in lengths]


def assert_same_gradients(actual, expected, tolerance=1e-4):
    """A key's bias shifts all of a query's scores alike, so its gradient is rounding noise around zero."""
    noise = {name for name, value in expected.items() if value.abs().max() < 1e-5}
    assert all(actual[name].abs().max() < 1e-4 for name in noise)
    assert_same(*({k: v for k, v in one.items() if k not in noise} for one in (actual, expected)), tolerance)
