"""Planning and running packs for a trainer that is built on Transformers' `Trainer`, as TRL's and ms-swift's are."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from vlkernels.backends.protocol import LogprobOptions
from vlkernels.packing.sample import Sample
from vlkernels.training.accumulation import Accumulation, without_engine
from vlkernels.training.cutting import cut_packs
from vlkernels.training.logprobs import score, score_ahead, score_plan
from vlkernels.training.packs import Plan, RowPack, Scores
from vlkernels.training.waves import Waves

if TYPE_CHECKING:
    from accelerate import Accelerator

Autocast = Callable[[], AbstractContextManager[object]]


@torch.no_grad()
def forward_only(model: nn.Module, samples: Sequence[Sample], options: LogprobOptions, autocast: Autocast) -> Scores:
    """Compute the samples' log-probs without a graph, as for the old policy or a reference."""
    model = without_engine(model)
    with autocast():
        plan = Waves(autocast).planned(model, cut_packs(model, samples))
        return score_plan(model, plan, options.temperature, options.entropy)


def run_packs(
    model: nn.Module,
    plan: Plan,
    options: LogprobOptions,
    loss_of: Callable[[RowPack, Tensor], Tensor],
    accumulation: Accumulation,
    autocast: Autocast,
) -> None:
    """Compute each pack's loss and, if gradients are enabled, add its gradients to the model's.

    Args:
        model: the policy, outside DDP or DeepSpeed.
        loss_of: takes a pack, or a wave of one, and its log-probs to their `RowPack.loss`.
    """
    is_training = torch.is_grad_enabled()
    with autocast():
        score_ahead(model, plan, options.temperature, options.entropy)
    called = accumulation.model if is_training else model
    for pack in plan.packs:
        with accumulation.pack(pack is plan.packs[-1]):
            if plan.waves:
                plan.waves.train(called, pack, options, loss_of, accumulation.backward)
                continue
            with autocast():
                output = score(called, pack, options.temperature, options.entropy, aux_loss=options.aux_loss)
            loss = loss_of(pack, output)
            if is_training:
                accumulation.backward(loss)


class LocalAccelerator:
    """An accelerator whose collectives see this rank only, for a loss that gathers its metrics."""

    is_main_process = False

    def __init__(self, accelerator: "Accelerator") -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> object:
        return getattr(self._accelerator, name)

    def gather(self, tensor: Tensor, *_: object, **__: object) -> Tensor:
        return torch.atleast_1d(tensor)

    gather_for_metrics = pad_across_processes = gather

    def reduce(self, tensor: Tensor, *_: object, **__: object) -> Tensor:
        return tensor.clone()

    def unwrap_model(self, model: nn.Module, *_: object, **__: object) -> nn.Module:
        return model
