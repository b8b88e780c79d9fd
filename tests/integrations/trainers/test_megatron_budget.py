"""The activation budget under Megatron: Transformers' gradients at each step, and only what was not kept runs again."""

import os
from functools import partial
from math import isqrt
from unittest.mock import patch

import pytest
from megatron.core import parallel_state

from instruments.budgets import budget_for_step
from tests.integrations.trainers import test_bridge
from tests.integrations.trainers.comparing import assert_small
from tests.support.calls import Calls
from tests.support.ranks import run_ranks
from vlkernels.runtime import offload

LAYERS = 4
SELECTIVE = {"recompute_granularity": "selective", "recompute_method": None, "recompute_num_layers": None}
NONE = SELECTIVE | {"recompute_granularity": None}


def within_budget(rank, folder, size, steps, options):
    os.environ["VLKERNELS_ACTIVATION_BUDGET"] = "1GiB"
    with (
        budget_for_step(steps[rank]),
        patch.object(test_bridge, "provider_for", partial(test_bridge.provider_for, **options)),
        patch.object(offload._Offloaded, "take", autospec=True, side_effect=offload._Offloaded.take) as taken,
        Calls() as calls,
    ):
        errors, _ = test_bridge.group_as_one_pack(rank, folder, size, size, False)
    return errors, calls.attention, taken.call_count


@pytest.mark.parametrize(
    ("model", "steps", "options", "again", "offloaded"),
    [
        ("text-dense", [0], {}, 0, 0),
        ("text-dense", [0], SELECTIVE, 0, 0),
        ("text-dense", [0, 0, LAYERS + 1, 2], NONE, 1, 0),
        ("dense", [99], {}, None, LAYERS),
    ],
)
def test_each_step(checkpoints, model, steps, options, again, offloaded, record_property):
    size = isqrt(len(steps))  # of TP and of CP
    for errors, attentions, taken in run_ranks(len(steps), within_budget, checkpoints / model, size, steps, options):
        assert_small(errors, record_property)
        assert again is None or attentions == size * (LAYERS + again)  # the ring has that many steps
        assert taken == offloaded


def with_experts_on_two_replicas(rank, folder):
    spread = partial(parallel_state.initialize_model_parallel, expert_model_parallel_size=2)
    with patch.object(parallel_state, "initialize_model_parallel", spread):
        return within_budget(rank, folder, 1, [0, LAYERS + 1], {"expert_model_parallel_size": 2})


def test_replicas_that_share_experts_take_one_step(checkpoints, record_property):
    for errors, attentions, _ in run_ranks(2, with_experts_on_two_replicas, checkpoints / "text-moe"):
        # An expert's gradient is the sum of both replicas'.
        assert_small({name: error for name, error in errors.items() if "experts" not in name}, record_property)
        assert attentions == LAYERS + 1
