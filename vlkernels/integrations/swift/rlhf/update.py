"""The gradients of several of ms-swift's micro-batches at once, from packs.

ms-swift's loss gathers its metrics from all ranks, and the ranks' packs hold different micro-batches. So a copy of the
trainer that communicates nothing gives each pack the loss that is trained. ms-swift's own step then calls the loss
again, on the log-probs that the packs left, for the value and the metrics that it logs.
"""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TypedDict
from unittest import mock

import torch
from swift.rl_core.data import GRPOBatch
from swift.rlhf_trainers import grpo_trainer
from torch import Tensor

from vlkernels.backends.protocol import LogprobOptions
from vlkernels.packing.sample import Sample
from vlkernels.runtime.dropout import applies_dropout
from vlkernels.training.accumulation import Accumulation
from vlkernels.training.cutting import cut_packs
from vlkernels.training.packs import Plan, RowPack, Scores
from vlkernels.training.update import LocalAccelerator, run_packs
from vlkernels.training.waves import Waves


@dataclass
class PackedRows:
    """Stands in for a micro-batch's inputs to the model."""

    samples: list[Sample]
    has_rollout_logprobs: bool = False  # on all ranks, or else the loss makes no rollout correction
    outputs: tuple[Tensor, Tensor | None] | None = None  # the policy's log-probs and entropies, [rows, tokens]


class ModelInputs(TypedDict):
    input_ids: Tensor  # [rows, 0], by which ms-swift counts the rows
    vlk_rows: PackedRows


class MicroBatch(TypedDict):
    model_inputs: ModelInputs
    grpo_batch: GRPOBatch


def rows_of(batch: MicroBatch) -> PackedRows:
    return batch["model_inputs"]["vlk_rows"]


def pooled(batches: Sequence[MicroBatch]) -> tuple[list[Sample], list[range]]:
    """Return all the micro-batches' samples, and the indexes of each one's among them."""
    bounds = accumulate((len(rows_of(batch).samples) for batch in batches), initial=0)
    return [sample for batch in batches for sample in rows_of(batch).samples], [range(*two) for two in pairwise(bounds)]


class Update:
    """Micro-batches that all meet the same weights. All ranks make one together."""

    def __init__(
        self, trainer: grpo_trainer.GRPOTrainer, accumulation: Accumulation, batches: Sequence[MicroBatch]
    ) -> None:
        self._trainer, self._accumulation, self._batches = trainer, accumulation, batches
        with trainer.accelerator.autocast():  # which the budget's bound depends on
            self.plan = self._planned()

    def run(self) -> None:
        """Add the gradients to the model's, if they are enabled, and leave each micro-batch its `outputs`."""
        trainer = self._trainer
        options = LogprobOptions(trainer.temperature, trainer.compute_entropy)
        run_packs(trainer.model, self.plan, options, self._pack_loss, self._accumulation, trainer.accelerator.autocast)

    def _planned(self) -> Plan:
        trainer = self._trainer
        plan = cut_packs(trainer.model, *pooled(self._batches), rescore=not applies_dropout(trainer.model))
        if not torch.is_grad_enabled():
            return plan
        return Waves(trainer.accelerator.autocast, self._idle_rows()).planned(self._accumulation.model, plan)

    def _idle_rows(self) -> set[int]:
        """Return the rows that should get no gradient: those filtered out, or with neither advantage nor KL term."""
        trainer, terms = self._trainer, [batch["grpo_batch"] for batch in self._batches]
        is_idle = torch.cat([one.truncated_mask for one in terms]) & trainer.overlong_filter
        if (trainer.kl_in_reward or not trainer.beta) and trainer.loss_type != "real":
            is_idle |= torch.cat([(one.advantages == 0).all(1) for one in terms])
        return set(is_idle.nonzero().flatten().tolist())

    def _pack_loss(self, pack: RowPack, output: Tensor) -> Tensor:
        return pack.loss(output, self._loss)

    def _loss(self, index: int, scores: Scores) -> Tensor:
        """Return a micro-batch's loss, divided as the trainer's own step would."""
        batch, silent = self._batches[index], copy(self._trainer)
        silent.accelerator = LocalAccelerator(silent.accelerator)
        silent._metrics, silent._logs = defaultdict(lambda: defaultdict(list)), defaultdict(list)
        rows = rows_of(batch)
        rows.outputs = logprobs, entropy = scores.laid_out(batch["grpo_batch"].completion_mask)
        # The one gathered value that is not a metric is whether every rank has the rollout's log-probs.
        with mock.patch.multiple(
            grpo_trainer, gather=torch.atleast_1d, gather_object=lambda _: [rows.has_rollout_logprobs]
        ):
            loss = silent.compute_loss(silent.model, batch)
        rows.outputs = logprobs.detach().requires_grad_(), None if entropy is None else entropy.detach()
        return loss / silent.current_gradient_accumulation_steps if silent.model.training else loss
