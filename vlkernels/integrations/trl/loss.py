"""The two calls of a micro-batch's loss, and the check that they are one function.

TRL's loss gathers its metrics from all ranks, and the ranks' packs hold different micro-batches. So a copy of the
trainer that communicates nothing gives each pack the loss that is trained. TRL's own step then calls the loss again, on
the log-probs that the packs left, for the value and the metrics that it logs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.consistency import failing_together
from vlkernels.training.update import LocalAccelerator

if TYPE_CHECKING:
    from trl import GRPOTrainer

Batch = dict[str, Any]  # one of TRL's micro-batches: tensors whose first axis is its rows, and what a subclass adds

ENTROPY_MASK = "vlk_entropy_mask"  # in a batch, the tokens that `top_entropy_quantile` keeps
_TOLERANCE = 1e-5  # relative; both calls run the same operations on the same numbers


@dataclass
class ModelOutputs:
    """What TRL's loss would get from the model for one micro-batch."""

    batch: Batch
    logprobs: Tensor  # [rows, completion tokens]
    entropy: Tensor  # [rows, completion tokens]
    aux_loss: Tensor | None  # a MoE's balance loss
    trained: list[Tensor] | None = None  # the `value_and_gradients` of the loss that was trained

    def is_of(self, input_ids: Tensor, attention_mask: Tensor) -> bool:
        """Tell whether these are the micro-batch's own prompts and completions."""
        ids = torch.cat([self.batch["prompt_ids"], self.batch["completion_ids"]], 1)
        mask = torch.cat([self.batch["prompt_mask"], self.batch["completion_mask"]], 1)
        return torch.equal(input_ids, ids) and torch.equal(attention_mask != 0, mask != 0)

    def copies(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the log-probs, entropies and balance loss as copies, which a loss may edit in place."""
        return self.logprobs.clone(), self.entropy.clone(), None if self.aux_loss is None else self.aux_loss.clone()

    def detached(self) -> ModelOutputs:
        """Return the same values as leaves of a new graph."""
        logprobs, entropy = (one.detach().requires_grad_() for one in (self.logprobs, self.entropy))
        aux_loss = None if self.aux_loss is None else self.aux_loss.detach().requires_grad_()
        return replace(self, logprobs=logprobs, entropy=entropy, aux_loss=aux_loss)

    def value_and_gradients(self, loss: Tensor) -> list[Tensor]:
        """Return the loss, and its gradient for each of these outputs. No weight gets a gradient."""
        outputs = [one for one in (self.logprobs, self.entropy, self.aux_loss) if one is not None and one.requires_grad]
        if not (outputs and loss.requires_grad):
            return [loss.detach()]
        return [loss.detach(), *torch.autograd.grad(loss.sum(), outputs, retain_graph=True, materialize_grads=True)]


def trained_loss(trainer: GRPOTrainer, outputs: ModelOutputs) -> tuple[Tensor, ModelOutputs]:
    """Return a micro-batch's loss, with its graph, and what the trainer's own call of the loss will need."""
    silent = copy(trainer)
    if isinstance(silent.compute_loss, LoggedLoss):
        del silent.compute_loss
    silent.vlk_outputs, silent.accelerator = outputs, LocalAccelerator(trainer.accelerator)
    silent.model = silent.model_wrapped = _WeightsOnly(trainer.model)
    silent._metrics = defaultdict(lambda: defaultdict(list))
    with _entropy_mask_of(silent, outputs):
        loss = silent.compute_loss(silent.model, copied(outputs.batch))
    return loss, replace(outputs.detached(), trained=outputs.value_and_gradients(loss))


class LoggedLoss:
    """Stands in for the trainer's `compute_loss`. Its result has no graph, since the packs have added the gradient."""

    def __init__(self, trainer: GRPOTrainer, world: Communicator | None) -> None:
        self._trainer, self._world = trainer, world

    def __call__(self, *arguments: object, **keywords: object) -> Tensor:
        trainer, outputs = self._trainer, self._trainer.vlk_outputs
        with _entropy_mask_of(trainer, outputs):
            loss = type(trainer).compute_loss(trainer, *arguments, **keywords)
        if outputs is None or not trainer.model.training:
            return loss
        with failing_together(self._world):
            pairs = zip(outputs.value_and_gradients(loss), outputs.trained, strict=False)
            if any(bool((logged - trained).norm() > _TOLERANCE * trained.norm()) for logged, trained in pairs):
                raise ValueError(
                    f"the loss of {type(trainer).__name__} gave another value or gradient when vlkernels called it "
                    "again, so it would log one loss and train another. A loss may not gather across ranks (except "
                    "for metrics), draw random numbers, keep state, or get inputs that were changed after "
                    "_prepare_inputs; compute such values in _generate_and_score_completions, and put them in the batch"
                )
        return loss.detach().requires_grad_()


def copied(batch: Batch, device: torch.device | str | None = None) -> Batch:
    """Copy a batch's tensors, to another device if one is given."""
    return {name: value.to(device, copy=True) if isinstance(value, Tensor) else value for name, value in batch.items()}


def _entropy_mask_of(trainer: GRPOTrainer, outputs: ModelOutputs | None) -> AbstractContextManager[object]:
    """Give the loss the mask that was computed over all ranks beforehand, if there is one."""
    if outputs is None or (mask := outputs.batch.get(ENTROPY_MASK)) is None:
        return nullcontext()
    return mock.patch.object(trainer, "get_high_entropy_mask", lambda *_, **__: mask)


class _WeightsOnly:
    """What a loss may have of the model. Its log-probs are there already, so it can neither be run nor changed."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.training, self.config = model, model.training, model.config

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("under vlkernels a loss cannot call the model; use _get_per_token_logps_and_entropies")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"under vlkernels a loss has the model's named_parameters() and config, but not its {name}"
        )

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        if isinstance(self._model, FSDPModule):  # gathering them would put the ranks out of step
            raise ValueError("under vlkernels and FSDP a loss cannot read the weights; use DDP, or weight_decay")
        return self._model.named_parameters(prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return (weight for _, weight in self.named_parameters(recurse=recurse))
