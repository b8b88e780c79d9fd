"""Running a pack on a Transformers model or a Megatron one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vlkernels.packing.sample import Sample
from vlkernels.runtime.balance import balance_loss
from vlkernels.runtime.scoring import Scoring
from vlkernels.training.cutting import cut_packs
from vlkernels.training.drivers import MegatronDriver, driver_of
from vlkernels.training.plan import Plan, RowPack, Scores


def model_inputs(
    model: Any, pack: RowPack, temperature: float = 1.0, entropy: bool = False, *, aux_loss: bool = False
) -> dict[str, Any]:
    """The keywords of `score`'s call of the model, for a trainer that makes that call itself.

    They serve one call, in the autograd mode that they were made in. The ranks that run the pack make them together.
    """
    driver = driver_of(model)
    is_megatron = isinstance(driver, MegatronDriver)
    job = driver.plan(Scoring(pack.packer, temperature, entropy, aux_loss and not is_megatron))
    is_balanced = driver.balances() if isinstance(driver, MegatronDriver) else aux_loss
    if is_balanced and pack.plan.ahead and torch.is_grad_enabled():
        raise ValueError("a MoE's balance loss needs each micro-batch in one pack; cut the packs without rescore")
    if is_megatron and is_balanced and torch.is_grad_enabled():
        return {"vlk_job": job, "vlk_uses": pack.uses(job.request.pack.mask.tokens), "vlk_weight": pack.weight}
    return {"vlk_job": job}


def score(
    model: Any, pack: RowPack, temperature: float = 1.0, entropy: bool = False, *, aux_loss: bool = False
) -> Tensor:
    """What `pack.part` and `pack.loss` take, whole on every rank of TP x CP.

    It is [the pack's rows, most scored tokens, 1], or [..., 2] with the entropies. A pipeline stage other than the
    last gets its hidden states, for the schedule to send on. `model` may be a reference that is built like the policy.

    `aux_loss` fills `pack.balance_losses` for a Transformers MoE. Megatron's joins the backward pass by itself.
    """
    inputs = model_inputs(model, pack, temperature, entropy, aux_loss=aux_loss)
    output, job = model(**inputs), inputs["vlk_job"]
    if not isinstance(output, Mapping):
        return output
    if aux_loss and pack.micro_batches and not pack.plan.ahead:
        options = output["router_logits"], job.architecture.experts_per_token, job.shard
        uses = zip(pack.micro_batches, pack.uses(job.request.pack.mask.tokens), strict=True)
        pack.balance_losses = {index: balance_loss(*options, counts) for index, counts in uses}
    return output["logprobs"]


@torch.no_grad()
def score_ahead(model: Any, plan: Plan, temperature: float = 1.0, entropy: bool = False) -> None:
    """Before the packs of a plan that was cut with `rescore`, with `score`'s arguments. It serves no pipeline."""
    _check_one_stage(model)
    for pack in plan.ahead:
        plan.known.update(zip(pack.rows, pack.part(score(model, pack, temperature, entropy)).rows, strict=True))
    torch.clear_autocast_cache()  # a training call in the same autocast block must not get casts without a gradient


@torch.no_grad()
def score_rows(
    model: Any, samples: Sequence[Sample], temperature: float = 1.0, entropy: bool = False, **cutting: Any
) -> Scores:
    """The scores of all the samples, in order and without a graph. `cutting` is for `cut_packs`.

    It serves no pipeline. There, run `cut_packs(model, samples).packs` through the schedule, and take `pack.part`.
    """
    _check_one_stage(model)
    found: dict[int, Tensor] = {}
    for pack in cut_packs(model, samples, **cutting).packs:
        found.update(zip(pack.rows, pack.part(score(model, pack, temperature, entropy)).rows, strict=True))
    torch.clear_autocast_cache()
    return Scores([found[row] for row in range(len(samples))])


def _check_one_stage(model: Any) -> None:
    if isinstance(driver := driver_of(model), MegatronDriver) and driver.stages > 1:
        raise ValueError(
            f"this model has {driver.stages} pipeline stages, so only Megatron's schedule can run it; call score in "
            "the schedule's forward step, and cut the packs without rescore"
        )
