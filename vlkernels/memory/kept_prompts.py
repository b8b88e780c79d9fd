"""Upper bounds on the bytes of kept prompts and of the waves beside them. The runtime and the planner both ask here."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil

from vlkernels.layout.limits import MAX_TOKENS
from vlkernels.memory.checkpoint_levels import PackBytes
from vlkernels.memory.footprint import PackFootprint, token_bytes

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


@dataclass(frozen=True)
class KeptFootprint:
    """All that the bytes of kept prompts and their waves depend on, apart from their lengths."""

    sizing: PackFootprint
    room: Room
    end_values: int  # of each prompt's logits and recurrent states
    gathered: float  # the bytes of FSDP's weights during sampling
    offload: bool
    learns: bool = True

    def fits(self, passes: Sequence[PassSize], budget: float) -> bool:
        """Tell whether the passes fit together, with every layer checkpointed in full but nothing more offloaded."""
        return self.prompt_bytes(passes).peak(2 * len(self.sizing.layers), self.offload) <= budget

    def held_bytes(self, passes: Sequence[PassSize], level: int) -> float:
        """Count what the passes hold while the waves run, at a level of the checkpoint policy."""
        layers = replace(self.prompt_bytes(passes), working=0, working_uncheckpointed=0)
        return self.learns * layers.peak(level, self.offload) + sum(self.kept_bytes(passes))

    def max_wave_tokens(self, budget: float, held: float) -> int:
        """Return the most tokens of a wave that runs no attention twice."""
        return most_tokens(lambda tokens: self._wave_peak(tokens) + held <= budget)

    def least_wave_tokens(self, longest_pass: int) -> int:
        """Return the tokens of the wave for which the prompts leave room."""
        return max(self.room.longest_completion, min(_USUAL_WAVE * self.sizing.setup.ranks, longest_pass // 4), 1)

    def prompt_bytes(self, passes: Sequence[PassSize]) -> PackBytes:
        """All the passes keep their layers' activations at once. Beside those, the largest of three phases counts."""
        total, longest = sum(one.tokens for one in passes), max((one.tokens for one in passes), default=0)
        prompts, (kept, sums) = sum(one.prompts for one in passes), self.kept_bytes(passes)
        ranks, sampled = self.sizing.setup.ranks, self.room.sampled_tokens
        one_pass = self.sizing.of(ceil(longest / ranks), prompts, chunked=False)
        cached_tokens = max(longest, total / ranks) + sampled / ranks
        sampling = kept + bool(sampled) * (self.gathered + cached_tokens * token_bytes(self.sizing))
        floor = max(sampling, kept + sums + self._wave_peak(self.least_wave_tokens(longest)))
        working = (max(one + max(kept, sums), floor) for one in (one_pass.working, one_pass.working_uncheckpointed))
        return PackBytes(self.sizing.of(ceil(total / ranks), prompts).layers, *working)

    def kept_bytes(self, passes: Sequence[PassSize]) -> tuple[float, float]:
        """Return the bytes of the kept keys, values, states and logits on a rank, and those of their gradients."""
        setup = self.sizing.setup
        keys = sum(ceil(one.tokens / setup.ranks) for one in passes) * token_bytes(self.sizing)
        ends = sum(one.prompts for one in passes) * self.end_values * _FP32
        return keys + ends, self.learns * (keys / setup.element * _FP32 + ends)

    def wave_bytes(self, tokens: int, held: float) -> PackBytes:
        setup, queries = self.sizing.setup, max(layer.queries for layer in self.sizing.layers)
        own = ceil(tokens / setup.ranks)
        # Attention's output is summed in fp32. Under CP a rank has all queries, outputs and gradients, and their parts.
        attention = tokens * queries * (_FP32 if setup.ranks == 1 else 3 * setup.element + 3 * _FP32)
        return replace(self.sizing, fixed=self.sizing.fixed + held + attention, levels=0).of(own, own)

    def _wave_peak(self, tokens: int) -> float:
        return self.wave_bytes(tokens, 0).peak(len(self.sizing.layers), self.offload)


def most_tokens(fits: Callable[[int], bool]) -> int:
    """Return the largest count of tokens that `fits`, or 0."""
    return bisect_left(range(1, MAX_TOKENS), True, key=lambda tokens: not fits(tokens))
