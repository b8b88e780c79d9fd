"""The pass over a wave of completions, against kept prompts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlkernels.backends.protocol import LogprobOptions
from vlkernels.backends.transformers.job import ModelJob
from vlkernels.backends.transformers.kept.budget import KeptBudget
from vlkernels.backends.transformers.kept.prompt_pass import PromptPass
from vlkernels.backends.transformers.protocol import Parts
from vlkernels.backends.transformers.replacement import PatchSettings
from vlkernels.layout.mask import spans_of
from vlkernels.layout.partition import spans_between
from vlkernels.layout.spans import Ints, offsets_of
from vlkernels.layout.transfers import to_device
from vlkernels.ops.attention import checked_inputs
from vlkernels.ops.logprob import token_logprobs
from vlkernels.ops.rows import RowMap, place_rows
from vlkernels.packing.pack import NO_ROW
from vlkernels.packing.sample import Sample
from vlkernels.packing.tokens import POSITION
from vlkernels.packing.wave import PackedWave
from vlkernels.runtime.checkpoint_policy import CheckpointPolicy
from vlkernels.runtime.kept import Kept
from vlkernels.runtime.recurrence import DeltaInputs, DeltaState
from vlkernels.runtime.tower import TowerWork
from vlkernels.runtime.wave_attention import WaveAttention


class WaveJob(ModelJob):
    """Its log-probs, and the gradients that it leaves with the passes, are those of a pack with the prompts in it.

    Args:
        passes: those that hold the samples' prompts. Each has its prompts in the order of its pack.
        prompts: for each sample, the number of its prompt, counted through `passes`.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        prompts: Ints,
        passes: Sequence[PromptPass],
        options: LogprobOptions,
        parts: Parts,
        settings: PatchSettings,
        budget: KeptBudget,
    ) -> None:
        self._wave = wave = PackedWave(samples, prompts, parts.architecture, settings.cp_size)
        super().__init__(options.request(wave), parts, settings)
        self.passes, self._budget, self.needs_all_tokens = passes, budget, True
        self._firsts = offsets_of(np.array([len(one.last_tokens) for one in passes], dtype=np.int64))
        self.tower_work = TowerWork([], 0)  # it has run with the prompts
        if passes and parts.architecture.is_generic:
            self.position_shifts = self._position_shifts()

    def choose_checkpoints(self, model: nn.Module) -> CheckpointPolicy:
        return self._budget.wave_policy(self.request.pack.mask.tokens)

    def must_match(self) -> dict[str, object]:
        wave = self._wave
        return super().must_match() | {"completions": np.concatenate([wave.prompts, wave.first_tokens])}

    def connect(self) -> None:
        prompts = self._wave.segment_prompts.repeat(self._wave.lengths)  # of each token
        prompts[prompts == NO_ROW] = self._firsts[-1]  # spare tokens come last, and see no prompt
        tables = []
        for one, first in zip(self.passes, self._firsts, strict=False):
            # A token sees what its prompt's last token sees. Those of other passes stand outside this pack.
            places = np.concatenate([[-1], one.last_tokens, [one.request.pack.mask.tokens]])
            queries = places[np.clip(prompts - first + 1, 0, len(places) - 1)]
            tables.append(spans_between(spans_of(one.request.pack.mask), queries, one.shard.rows))
        self._wave_attention = WaveAttention(self.shard, tables)
        self._segment_prompts = RowMap(self._wave.segment_prompts, int(self._firsts[-1]), self.shard.device)

    def embed(self, embedding: Callable[[Tensor], Tensor], features: Sequence[Tensor]) -> Tensor:
        """If only the tower is trained, a reentrant checkpoint would see no reason to run backward."""
        hidden = super().embed(embedding, features)
        return hidden.requires_grad_() if torch.is_grad_enabled() else hidden

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, layer: int) -> Tensor:
        kept, memo = [one.keys[layer] for one in self.passes], self.checkpoint_policy.memo(layer)
        return self._wave_attention(*checked_inputs(q, k, v, scale, self.shard.backend), kept, memo)

    def recur(self, inputs: DeltaInputs, layer: int) -> Tensor:
        if not self.passes:
            return self.recurrence(inputs)
        states = self._taken([one.states[layer] for one in self.passes], self._segment_prompts)
        return self.recurrence(inputs, DeltaState(*states))

    def run(self, lm: PreTrainedModel) -> dict[str, Any]:
        logprobs = super().run(lm)["logprobs"]  # [samples, tokens, 1 or 2], with zeros for the first tokens
        if (self._wave.first_tokens != NO_ROW).any():
            first = logprobs[:, :1] + self._first_logprobs()[:, None].to(logprobs.dtype)
            logprobs = torch.cat([first, logprobs[:, 1:]], dim=1)
        return {"logprobs": logprobs}

    def _first_logprobs(self) -> Tensor:
        """Return [samples, 1 or 2] from the prompts' own logits. Every rank computes each distinct one."""
        wave, request, device, backend = self._wave, self.request, self.shard.device, self.shard.backend
        is_scored, answers = wave.first_tokens != NO_ROW, np.full(len(wave.prompts), NO_ROW)
        pairs = np.stack([wave.prompts, wave.first_tokens], axis=1)[is_scored]
        distinct, inverse = np.unique(pairs, axis=0, return_inverse=True)
        answers[is_scored] = inverse.ravel()
        rows = RowMap(distinct[:, 0], int(self._firsts[-1]), device)
        (logits,) = self._taken([one.logits for one in self.passes], rows)
        found = token_logprobs(logits, to_device(distinct[:, 1], device), request.temperature, request.entropy, backend)
        return place_rows(found.contiguous(), RowMap(answers, len(distinct), device), backend)

    def _taken(self, kept: Sequence[Kept], prompts: RowMap) -> list[Tensor]:
        """Take some prompts' rows from tensors that have one for each prompt of a pass."""
        joined = [torch.cat(parts) for parts in zip(*(one.borrow() for one in kept), strict=True)]
        return [place_rows(x.flatten(1), prompts, self.shard.backend).unflatten(1, x.shape[1:]) for x in joined]

    def _position_shifts(self) -> Tensor:
        """A generic model's positions after its media are known only from its own forward, in the prompts' pass."""
        shifts = []
        for one in self.passes:
            counted = one.request.pack.tokens[one.last_tokens, POSITION][:, 0] + 1
            shifts.append(one.next_positions - to_device(counted, self.shard.device))
        axes = max(len(shift) for shift in shifts)  # a pass of text alone has one
        prompts = self._wave.segment_prompts.repeat(self._wave.lengths)[self.shard.rows].clip(0)
        return torch.cat([shift.expand(axes, -1) for shift in shifts], dim=1)[:, to_device(prompts, self.shard.device)]
