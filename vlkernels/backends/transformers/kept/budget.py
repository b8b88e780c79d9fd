"""How kept prompts, the rollout's cache and the waves share one activation budget."""

from collections.abc import Sequence

import torch
from torch import nn

from vlkernels.backends.transformers.gathered_weights import bytes_to_gather
from vlkernels.backends.transformers.pack_sizes import budget_of, policy_within, sizing_of
from vlkernels.backends.transformers.protocol import Parts
from vlkernels.backends.transformers.replacement import PatchSettings
from vlkernels.backends.transformers.wrappers import autocast_of
from vlkernels.layout.limits import MAX_TOKENS
from vlkernels.memory.checkpoint_levels import PackBytes
from vlkernels.memory.kept_prompts import KeptFootprint, PassSize, Room, most_tokens
from vlkernels.packing.architecture import LINEAR_ATTENTION, Architecture
from vlkernels.runtime.checkpoint_policy import CheckpointPolicy, may_choose

__all__ = ["KeptBudget", "PassSize", "Room", "state_values"]


class KeptBudget:
    """It is measured once, before the prompts run. Without a budget everything fits."""

    def __init__(self, model: nn.Module, parts: Parts, settings: PatchSettings, room: Room) -> None:
        self._parts, self._settings = parts, settings
        with autocast_of(model):
            self._budget, sizing = budget_of(parts, settings), sizing_of(model, parts, settings, False)
        ends = parts.architecture.vocabulary.size + state_values(parts.architecture)
        gathered = bytes_to_gather(model) if room.sampled_tokens else 0
        self._footprint = KeptFootprint(sizing, room, ends, gathered, settings.offload, torch.is_grad_enabled())
        self._held = 0.0  # by the prompts, while the waves run

    def fits(self, passes: Sequence[PassSize]) -> bool:
        """Tell whether the passes fit together, with every layer checkpointed in full but nothing more offloaded."""
        return self._budget is None or self._footprint.fits(passes, self._budget.device_bytes)

    def max_prompt_tokens(self) -> int:
        """Return the tokens of the longest pass that `fits`."""
        return most_tokens(lambda tokens: self.fits([PassSize(tokens, 1)]))

    def prompt_policy(self, passes: Sequence[PassSize]) -> CheckpointPolicy:
        """Choose the checkpoints for each of the passes that are alive together."""
        return self._policy(self._footprint.prompt_bytes(passes))

    def hold(self, passes: Sequence[PassSize], level: int) -> None:
        """Count what the passes keep at the level that the ranks have agreed on."""
        self._held = self._footprint.held_bytes(passes, level)

    def max_wave_tokens(self) -> int:
        """Return the most tokens of a wave that runs no attention twice."""
        if self._budget is None:
            return MAX_TOKENS
        return self._footprint.max_wave_tokens(self._budget.device_bytes, self._held)

    def wave_policy(self, tokens: int) -> CheckpointPolicy:
        return self._policy(self._footprint.wave_bytes(tokens, self._held))

    def _policy(self, sizes: PackBytes) -> CheckpointPolicy:
        if self._budget is None or not may_choose():
            return CheckpointPolicy()
        return policy_within(self._budget, sizes, self._parts, self._settings)


def state_values(architecture: Architecture) -> int:
    """Count one sequence's recurrent state, over all the layers."""
    net = architecture.delta_net
    return architecture.layers.count(LINEAR_ATTENTION) * net.value_heads * net.key_dim * net.value_dim if net else 0
