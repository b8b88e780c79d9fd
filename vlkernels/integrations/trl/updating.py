"""The half of the trainer that takes its steps, on packs in place of micro-batches."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from time import perf_counter
from unittest import mock

import torch
from torch import Tensor, nn

from vlkernels.integrations.trl.generating import GeneratingTrainer
from vlkernels.integrations.trl.intake import Row
from vlkernels.integrations.trl.lookahead import Lookahead
from vlkernels.integrations.trl.loss import Batch, ModelOutputs
from vlkernels.integrations.trl.update import MicroBatchUpdate
from vlkernels.training.accumulation import accumulation_for
from vlkernels.training.log import SharingLog


class UpdatingTrainer(GeneratingTrainer):
    """Overrides TRL's steps of training and of evaluation. `GRPOTrainer` sets the attributes."""

    _sharing: SharingLog
    _waiting: list[ModelOutputs]  # of the next micro-batches, whose gradients the model has already

    def get_batch_samples(
        self, epoch_iterator: Iterator[list[Row]], num_batches: int, device: torch.device
    ) -> tuple[list[list[Row]], Tensor | int | None]:
        if self._lookahead is None or self._lookahead.epoch is not epoch_iterator:
            loader = self.callback_handler.train_dataloader
            self._lookahead = Lookahead(epoch_iterator, loader, self.accelerator.gradient_state)
        batches, items = super().get_batch_samples(self._lookahead, num_batches, device)
        self._coming, self._waiting = list(batches), []
        return batches, items

    def training_step(self, model: nn.Module, inputs: list[Row], num_items_in_batch: Tensor | int | None) -> Tensor:
        """Take one micro-batch. The first of a generation or of an optimizer step trains those that follow it too."""
        started = perf_counter()
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # a schedule-free optimizer swaps its weights in
            self.optimizer.train()
        del self._coming[:1]
        batch = self._prepare_inputs(inputs)
        if not self._waiting:
            first = self._step % self.args.steps_per_generation
            self._waiting = self._update(self._buffered_inputs[first : first + 1 + len(self._coming)])
        if not self._coming:
            self._log_step_metrics()
        self._current_train_step_time += perf_counter() - started
        with self._replaying(batch, self._waiting.pop(0)), accumulation_for(self).training_step():
            return super().training_step(model, inputs, num_items_in_batch)

    def prediction_step(
        self, model: nn.Module, inputs: list[Row], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor, None, None]:
        batch = self._prepare_inputs(inputs)
        with torch.no_grad():
            (outputs,) = self._update([batch])
        self._log_step_metrics()
        with self._replaying(batch, outputs):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    def _update(self, batches: list[Batch]) -> list[ModelOutputs]:
        """Run micro-batches as packs, with backward if gradients are enabled."""
        metrics = self._step_metrics[self._mode]
        with metrics.timing("update_seconds"), self._encoded.serving(self.model):
            update = MicroBatchUpdate(self, self._generation, self._ranks, batches)
            if self.model.training:
                self._sharing.note(update.plan, self.num_generations)
            metrics.add("tokens_saved", update.tokens_saved if self._ranks.rank == 0 else 0)
            return update.run()

    def _log_step_metrics(self) -> None:
        for name, value in self._step_metrics[self._mode].collect(self._ranks.world).items():
            self._metrics[self._mode][name].append(value)

    def _replaying(self, batch: Batch, outputs: ModelOutputs) -> AbstractContextManager[object]:
        """Let TRL's own step compute the loss that it logs, from a batch and outputs that are ready.

        That step has no hook between preparing its batch and calling the loss, and would sample again.
        """
        return mock.patch.multiple(self, _prepare_inputs=lambda _: batch, vlk_outputs=outputs)
