"""The gradients of several of TRL's micro-batches at once, from packs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from vlkernels.integrations.trl.generation import Generation
from vlkernels.integrations.trl.loss import ENTROPY_MASK, Batch, Scored, trained_loss
from vlkernels.integrations.trl.ranks import ContextRanks
from vlkernels.training.cutting import cut_packs
from vlkernels.training.plan import Plan, RowPack, Scores
from vlkernels.training.scoring import score, score_ahead, score_rows

PROMPT_INDEX = "vlk_prompt"  # in a batch, each row's index among its generation's prompts


class Update:
    """Micro-batches of one generation that all meet the same weights. Every rank gives equally many."""

    def __init__(self, trainer: Any, generation: Generation, ranks: ContextRanks, own: Sequence[Batch]) -> None:
        self._trainer, self._ranks, self._scored = trainer, ranks, dict[int, Scored]()
        pooled = ranks.pooled([_moved(batch, "cpu") for batch in own]) if ranks.size > 1 else own
        self._batches = [_moved(batch, trainer.accelerator.device) for batch in pooled]
        samples = [
            sample
            for batch in self._batches
            for sample in generation.samples(
                batch[PROMPT_INDEX].tolist(), batch["completion_ids"], batch["completion_mask"]
            )
        ]
        bounds = accumulate((len(batch[PROMPT_INDEX]) for batch in self._batches), initial=0)
        rows = [range(*pair) for pair in pairwise(bounds)]
        with trainer.accelerator.autocast():  # which the budget's bound depends on
            self.plan: Plan = cut_packs(trainer.model, samples, rows, rescore=not trainer.aux_loss_enabled)

    def run(self) -> list[Scored]:
        """Add the gradients to the model's, if they are enabled, and return this rank's micro-batches' scores."""
        trainer, plan, is_training = self._trainer, self.plan, torch.is_grad_enabled()
        accelerator, model = trainer.accelerator, trainer.model_wrapped if is_training else trainer.model
        with accelerator.autocast():
            if trainer.top_entropy_quantile < 1:
                self._mask_by_entropy()
            score_ahead(trainer.model, plan, trainer.temperature, entropy=True)
        for pack in plan.packs:
            with _reducing(model, pack is plan.packs[-1]):
                with accelerator.autocast():
                    output = score(model, pack, trainer.temperature, entropy=True, aux_loss=trainer.aux_loss_enabled)
                loss = pack.loss(output, lambda index, scores, pack=pack: self._loss(pack, index, scores))  # type: ignore[misc]
                if is_training:  # all the CP ranks' losses are here, and their gradients are averaged as TRL's are
                    accelerator.backward(loss / self._ranks.size)
        return self._ranks.own([self._scored[index] for index in range(len(self._batches))])

    def _loss(self, pack: RowPack, index: int, scores: Scores) -> Tensor:
        batch = self._batches[index]
        logprobs, entropy = scores.laid_out(batch["completion_mask"])
        assert entropy is not None
        scored = Scored(batch, logprobs, entropy, pack.balance_losses.get(index))
        loss, self._scored[index] = trained_loss(self._trainer, scored)
        return loss

    def _mask_by_entropy(self) -> None:
        """The threshold is over all ranks' rows of a step, so it costs a pass of its own."""
        trainer, ranks = self._trainer, self._ranks
        scores, masks = score_rows(trainer.model, self.plan.samples, trainer.temperature, entropy=True), []
        for batch, rows in ranks.own(list(zip(self._batches, self.plan.micro_batches, strict=True))):
            _, entropy = Scores([scores.rows[row] for row in rows]).laid_out(batch["completion_mask"])
            counted = batch["completion_mask"] * batch.get("tool_mask", 1)
            masks.append(trainer.get_high_entropy_mask(entropy, counted, 1 - trainer.top_entropy_quantile).cpu())
        for batch, mask in zip(self._batches, ranks.pooled(masks), strict=True):
            batch[ENTROPY_MASK] = mask.to(trainer.accelerator.device)


def _moved(batch: Batch, device: Any) -> Batch:
    """Copies, since a pickled view takes all its storage along."""
    return {name: value.to(device, copy=True) if isinstance(value, Tensor) else value for name, value in batch.items()}


@contextmanager
def _reducing(model: Any, is_last: bool) -> Iterator[None]:
    """The trainer has turned the reduction off until its last micro-batch, whose backward pass reaches no weight.

    FSDP reduces after every pack, or it would hold whole gradients. A sum that is averaged again stays as it is.
    """
    if isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(True)
    is_ddp = isinstance(ddp := getattr(model, "_orig_mod", model), nn.parallel.DistributedDataParallel)
    if is_ddp:
        before, ddp.require_backward_grad_sync = ddp.require_backward_grad_sync, is_last
    try:
        yield
    finally:
        if is_ddp:
            ddp.require_backward_grad_sync = before
