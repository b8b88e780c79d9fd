"""How kept prompts, the rollout's cache and the waves share one activation budget."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil

import torch
from torch import nn

from vlkernels.backends.transformers.gathered_weights import bytes_to_gather
from vlkernels.backends.transformers.pack_sizes import budget_of, policy_within, sizing_of
from vlkernels.backends.transformers.protocol import Parts
from vlkernels.backends.transformers.replacement import PatchSettings
from vlkernels.backends.transformers.wrappers import autocast_of
from vlkernels.layout.limits import MAX_TOKENS
from vlkernels.memory.checkpoint_levels import PackBytes
from vlkernels.packing.architecture import LINEAR_ATTENTION
from vlkernels.runtime.checkpoint_policy import CheckpointPolicy, may_choose

_FP32 = 4
_USUAL_WAVE = 4096  # tokens on a rank, which keep a GPU busy


@dataclass(frozen=True)
class Room:
    """What the caller knows of the work that will run beside the kept prompts, in tokens of all the CP ranks."""

    longest_completion: int = 0
    sampled_tokens: int = 0  # that the rollout's cache should hold at once


@dataclass(frozen=True)
class PassSize:
    tokens: int  # of all the CP ranks
    prompts: int


class KeptBudget:
    """It is measured once, before the prompts run. Without a budget everything fits."""

    def __init__(self, model: nn.Module, parts: Parts, settings: PatchSettings, room: Room) -> None:
        self._parts, self._settings, self._room, self._learns = parts, settings, room, torch.is_grad_enabled()
        with autocast_of(model):
            self._budget, self._sizing = budget_of(parts, settings), sizing_of(model, parts, settings, False)
        self._layers, self._ranks = len(self._sizing.layers), settings.cp_size
        self._gathered = bytes_to_gather(model) if room.sampled_tokens else 0
        self._held = 0.0  # by the prompts, while the waves run

    def fits(self, passes: Sequence[PassSize]) -> bool:
        """Tell whether the passes fit together, with every layer checkpointed in full but nothing more offloaded."""
        if self._budget is None:
            return True
        return self._prompt_bytes(passes).peak(2 * self._layers, self._settings.offload) <= self._budget.device_bytes

    def max_prompt_tokens(self) -> int:
        """Return the tokens of the longest pass that `fits`."""
        return _largest(lambda tokens: self.fits([PassSize(tokens, 1)]))

    def prompt_policy(self, passes: Sequence[PassSize]) -> CheckpointPolicy:
        """Choose the checkpoints for each of the passes that are alive together."""
        return self._policy(self._prompt_bytes(passes))

    def hold(self, passes: Sequence[PassSize], level: int) -> None:
        """Count what the passes keep at the level that the ranks have agreed on."""
        layers = replace(self._prompt_bytes(passes), working=0, working_uncheckpointed=0)
        self._held = self._learns * layers.peak(level, self._settings.offload) + sum(self._kept_bytes(passes))

    def max_wave_tokens(self) -> int:
        """Return the most tokens of a wave that runs no attention twice."""
        if (budget := self._budget) is None:
            return MAX_TOKENS
        return _largest(lambda tokens: self._wave_peak(tokens) + self._held <= budget.device_bytes)

    def wave_policy(self, tokens: int) -> CheckpointPolicy:
        return self._policy(self._wave_bytes(tokens, self._held))

    def _policy(self, sizes: PackBytes) -> CheckpointPolicy:
        if self._budget is None or not may_choose():
            return CheckpointPolicy()
        return policy_within(self._budget, sizes, self._parts, self._settings)

    def _prompt_bytes(self, passes: Sequence[PassSize]) -> PackBytes:
        """All the passes keep their layers' activations at once. Beside those, the largest of three phases counts."""
        total, longest = sum(one.tokens for one in passes), max((one.tokens for one in passes), default=0)
        prompts, (kept, sums) = sum(one.prompts for one in passes), self._kept_bytes(passes)
        one_pass = self._sizing.of(ceil(longest / self._ranks), prompts, chunked=False)
        cached_tokens = max(longest, total / self._ranks) + self._room.sampled_tokens / self._ranks
        sampling = kept + self._gathered + bool(self._room.sampled_tokens) * cached_tokens * self._bytes_per_key
        wave_tokens = max(self._room.longest_completion, min(_USUAL_WAVE * self._ranks, longest // 4), 1)
        floor = max(sampling, kept + sums + self._wave_peak(wave_tokens))
        working = (max(one + max(kept, sums), floor) for one in (one_pass.working, one_pass.working_uncheckpointed))
        return PackBytes(self._sizing.of(ceil(total / self._ranks), prompts).layers, *working)

    def _kept_bytes(self, passes: Sequence[PassSize]) -> tuple[float, float]:
        """Return the bytes of the kept keys, values, states and logits on a rank, and those of their gradients."""
        architecture, element = self._parts.architecture, self._sizing.setup.element
        keys = sum(ceil(one.tokens / self._ranks) for one in passes) * self._bytes_per_key
        values = architecture.vocabulary.size
        if net := architecture.delta_net:
            values += architecture.layers.count(LINEAR_ATTENTION) * net.value_heads * net.key_dim * net.value_dim
        ends = sum(one.prompts for one in passes) * values * _FP32
        return keys + ends, self._learns * (keys / element * _FP32 + ends)

    @property
    def _bytes_per_key(self) -> float:
        """With its value, in all the layers."""
        return 2 * sum(layer.keys for layer in self._sizing.layers) * self._sizing.setup.element

    def _wave_peak(self, tokens: int) -> float:
        return self._wave_bytes(tokens, 0).peak(self._layers, self._settings.offload)

    def _wave_bytes(self, tokens: int, held: float) -> PackBytes:
        own, queries = ceil(tokens / self._ranks), max(layer.queries for layer in self._sizing.layers)
        # Attention's output is summed in fp32. Under CP a rank has all queries, outputs and gradients, and their parts.
        attention = tokens * queries * (_FP32 if self._ranks == 1 else 3 * self._sizing.setup.element + 3 * _FP32)
        return replace(self._sizing, fixed=self._sizing.fixed + held + attention, levels=0).of(own, own)


def _largest(fits: Callable[[int], bool]) -> int:
    return bisect_left(range(1, MAX_TOKENS), True, key=lambda tokens: not fits(tokens))
