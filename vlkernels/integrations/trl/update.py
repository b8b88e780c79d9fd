"""The gradients of several of TRL's micro-batches at once, from packs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from vlkernels.backends.protocol import LogprobOptions
from vlkernels.integrations.trl.generation import Generation
from vlkernels.integrations.trl.loss import ENTROPY_MASK, Batch, ModelOutputs, copied, trained_loss
from vlkernels.integrations.trl.ranks import ContextRanks
from vlkernels.packing.sample import Sample
from vlkernels.training.accumulation import accumulation_for, without_engine
from vlkernels.training.cutting import cut_packs
from vlkernels.training.packs import Plan, RowPack, Scores
from vlkernels.training.update import forward_only, run_packs
from vlkernels.training.waves import Waves

if TYPE_CHECKING:
    from trl import GRPOTrainer

ROW_NUMBER = "vlk_row"  # in a batch, each row's number in its `Generation`


class MicroBatchUpdate:
    """Micro-batches of one generation that all meet the same weights. Every rank gives equally many."""

    def __init__(self, trainer: GRPOTrainer, generation: Generation, ranks: ContextRanks, own: Sequence[Batch]) -> None:
        self._trainer, self._generation, self._ranks = trainer, generation, ranks
        self._outputs: dict[int, ModelOutputs] = {}  # by micro-batch of the CP group
        # These are copies, since a pickled view takes all its storage along.
        pooled = ranks.pooled([copied(batch, "cpu") for batch in own]) if ranks.size > 1 else own
        self._batches = [copied(batch, trainer.accelerator.device) for batch in pooled]
        samples = [
            sample
            for batch in self._batches
            for sample in generation.samples(
                batch[ROW_NUMBER].tolist(), batch["completion_ids"], batch["completion_mask"]
            )
        ]
        bounds = accumulate((len(batch[ROW_NUMBER]) for batch in self._batches), initial=0)
        rows = [range(*pair) for pair in pairwise(bounds)]
        with trainer.accelerator.autocast():  # which the budget's bound depends on
            self.plan = self._planned(samples, rows)

    def _planned(self, samples: list[Sample], micro_batches: list[range]) -> Plan:
        trainer, is_training = self._trainer, torch.is_grad_enabled()
        waves = Waves(trainer.accelerator.autocast, self._idle_rows() if is_training else ())
        if is_training and (kept := self._generation.kept_for(trainer.model, samples)):
            return replace(waves, kept=kept).whole_plan(trainer.model, samples, micro_batches)
        self._generation.release()
        plan = cut_packs(trainer.model, samples, micro_batches, rescore=not trainer.aux_loss_enabled)
        has_waves = is_training and not trainer.aux_loss_enabled
        return waves.planned(accumulation_for(trainer).model, plan) if has_waves else plan

    def _idle_rows(self) -> set[int]:
        """Return the rows to which TRL's own loss gives no gradient: those without advantage, if that is all it has."""
        if self._trainer.beta or self._trainer._entropy_bonus_enabled:
            return set()
        flags = [(batch["advantages"].reshape(len(batch[ROW_NUMBER]), -1) == 0).all(1) for batch in self._batches]
        return set(torch.cat(flags).nonzero().flatten().tolist())

    @property
    def tokens_saved(self) -> int:
        """How many of the CP group's tokens are not run, since others stand for them."""
        run = sum(int((pack.packed.pack.uses > 0).sum()) for pack in self.plan.packs if pack.rows)
        return sum(sample.length for sample in self.plan.samples) - run

    def run(self) -> list[ModelOutputs]:
        """Add the gradients to the model's, if they are enabled, and return the outputs for this rank's batches."""
        trainer = self._trainer
        if trainer.top_entropy_quantile < 1:
            self._mask_by_entropy()
        options = LogprobOptions(logprob_temperature(trainer), entropy=True, aux_loss=trainer.aux_loss_enabled)
        accumulation = accumulation_for(trainer)
        run_packs(trainer.model, self.plan, options, self._pack_loss, accumulation, trainer.accelerator.autocast)
        self._generation.release()
        return self._ranks.own([self._outputs[index] for index in range(len(self._batches))])

    def _pack_loss(self, pack: RowPack, output: Tensor) -> Tensor:
        return pack.loss(output, partial(self._loss, pack))

    def _loss(self, pack: RowPack, index: int, scores: Scores) -> Tensor:
        batch = self._batches[index]
        logprobs, entropy = scores.laid_out(self._logprob_mask(batch))
        assert entropy is not None
        outputs = ModelOutputs(batch, logprobs, entropy, pack.balance_losses.get(index))
        loss, self._outputs[index] = trained_loss(self._trainer, outputs)
        return loss / self._ranks.size  # all the CP ranks' losses are here, and TRL averages over ranks

    def _logprob_mask(self, batch: Batch) -> Tensor:
        return self._generation.logprob_mask(batch[ROW_NUMBER].tolist(), batch["completion_mask"])

    def _mask_by_entropy(self) -> None:
        """Put TRL's entropy mask in each batch. Its threshold is over all ranks, so it costs a pass of its own."""
        trainer, ranks = self._trainer, self._ranks
        scores, masks = logprobs_of(trainer, trainer.model, self._generation, self.plan.samples, entropy=True), []
        for batch, rows in ranks.own(list(zip(self._batches, self.plan.micro_batches, strict=True))):
            _, entropy = Scores([scores.rows[row] for row in rows]).laid_out(self._logprob_mask(batch))
            counted = batch["completion_mask"] * batch.get("tool_mask", 1)
            masks.append(trainer.get_high_entropy_mask(entropy, counted, 1 - trainer.top_entropy_quantile).cpu())
        for batch, mask in zip(self._batches, ranks.pooled(masks), strict=True):
            batch[ENTROPY_MASK] = mask.to(trainer.accelerator.device)


@torch.no_grad()
def logprobs_of(
    trainer: GRPOTrainer, model: nn.Module, generation: Generation, samples: Sequence[Sample], entropy: bool = False
) -> Scores:
    """Compute log-probs without a graph. The policy that sampled reads its kept prompts, and a reference runs them."""
    autocast, options = trainer.accelerator.autocast, LogprobOptions(logprob_temperature(trainer), entropy)
    model = without_engine(model)
    with autocast():
        if kept := generation.kept_for(model, samples):
            values = Waves(autocast).values(model, kept, samples, list(range(len(samples))), options)
            return Scores([values[row] for row in range(len(samples))])
    return forward_only(model, samples, options, autocast)


def logprob_temperature(trainer: GRPOTrainer) -> float:
    """Greedy decoding has no temperature, so its log-probs are the plain ones."""
    return trainer.temperature or 1.0
