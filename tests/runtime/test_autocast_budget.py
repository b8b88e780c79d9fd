"""The budget's bound for fp32 weights under autocast, against traced peaks at the 8B's widths."""

import pytest
import torch

from instruments.autocast_traces import autocast_peak
from instruments.budgets import budget_for_step
from instruments.reference_workload import config_8b, random_model
from vlkernels.backends.transformers.demo_models import with_lora


def peak_and_bound(model, step, **options):
    with budget_for_step(step) as bounds:
        return autocast_peak(model, activation_budget="1GiB", **options), bounds[-1]


def test_the_bound_counts_activations_in_16_bits():
    model = with_lora(random_model(config_8b(layers=5, tower_depth=1), "meta", torch.float32), 32)
    peak, bound = peak_and_bound(model, step=0, frames=32)
    assert peak <= bound <= 1.5 * peak


@pytest.mark.slow
def test_the_bound_covers_the_casts_that_autocast_caches():
    """In the second micro-batch, the room for gradients no longer hides them."""
    model = random_model(config_8b(layers=12, tower_depth=1), "meta", torch.float32)
    peak, bound = peak_and_bound(model, step=12, frames=2, updates=2)
    assert peak <= bound
