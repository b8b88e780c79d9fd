"""Running a trainer's packs for their log-probs, on any backend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vlkernels.backends.protocol import LogprobOptions, ModelBackend
from vlkernels.backends.selection import backend_of
from vlkernels.packing.sample import Sample
from vlkernels.runtime.balance_loss import balance_loss
from vlkernels.training.cutting import cut_packs
from vlkernels.training.packs import Plan, RowPack, Scores


def model_inputs(
    model: nn.Module, pack: RowPack, temperature: float = 1.0, entropy: bool = False, *, aux_loss: bool = False
) -> dict[str, Any]:
    """Return the keywords of `score`'s call of the model, for a trainer that makes that call itself.

    They are for one call, in the autograd mode that they were made in. The ranks that run the pack make them together.
    """
    return _model_inputs(backend_of(model), pack, LogprobOptions(temperature, entropy, aux_loss))


def score(
    model: nn.Module, pack: RowPack, temperature: float = 1.0, entropy: bool = False, *, aux_loss: bool = False
) -> Tensor:
    """Compute the log-probs that `pack.part` and `pack.loss` take, whole on every rank of TP x CP.

    They are [the pack's rows, most scored tokens, 1], or [..., 2] with the entropies. A pipeline stage other than the
    last gets its hidden states, for the schedule to send on. `model` may be a reference that is built like the policy.

    `aux_loss` fills `pack.balance_losses` for a Transformers MoE. Megatron's joins the backward pass by itself.
    """
    if waves := pack.plan.waves:
        return waves.score(model, pack, LogprobOptions(temperature, entropy))
    backend = backend_of(model)
    inputs = _model_inputs(backend, pack, LogprobOptions(temperature, entropy, aux_loss))
    output, job = backend.read_output(model(**inputs)), inputs["vlk_job"]
    if output.router_logits and pack.micro_batches and not pack.plan.ahead:
        options = output.router_logits, job.architecture.experts_per_token, job.shard
        uses = zip(pack.micro_batches, pack.uses(job.request.pack.mask.tokens), strict=True)
        pack.balance_losses = {index: balance_loss(*options, counts) for index, counts in uses}
    return output.values


@torch.no_grad()
def score_ahead(model: nn.Module, plan: Plan, temperature: float = 1.0, entropy: bool = False) -> None:
    """Run the first pass of gradient caching, before the packs of a plan that was cut with `rescore`.

    Pass `score`'s arguments. It does not support a pipeline.
    """
    _check_one_stage(model)
    for pack in plan.ahead:
        plan.cache.keep(pack.by_row(score(model, pack, temperature, entropy)))
    torch.clear_autocast_cache()  # a training call in the same autocast block must not get casts without a gradient


@torch.no_grad()
def score_rows(
    model: nn.Module, samples: Sequence[Sample], temperature: float = 1.0, entropy: bool = False, **cutting: Any
) -> Scores:
    """Compute the log-probs of all the samples, in order and without a graph. `cutting` is for `cut_packs`.

    Under a pipeline, run `cut_packs(model, samples).packs` through the schedule instead, and take `pack.part`.
    """
    _check_one_stage(model)
    return score_plan(model, cut_packs(model, samples, **cutting), temperature, entropy)


@torch.no_grad()
def score_plan(model: nn.Module, plan: Plan, temperature: float = 1.0, entropy: bool = False) -> Scores:
    """Do as `score_rows`, for packs that are cut already."""
    found: dict[int, Tensor] = {}
    for pack in plan.packs:
        found |= pack.by_row(score(model, pack, temperature, entropy))
    torch.clear_autocast_cache()
    return Scores([found[row] for row in range(len(plan.samples))])


def _model_inputs(backend: ModelBackend, pack: RowPack, options: LogprobOptions) -> dict[str, Any]:
    job, learns = backend.plan(lambda: pack.packed, options), torch.is_grad_enabled()
    if learns and pack.plan.ahead and (backend.has_balance_loss or job.request.router_logits):
        raise ValueError("a MoE's balance loss needs each micro-batch in one pack; cut the packs without rescore")
    if learns and backend.has_balance_loss:  # the model computes one for each micro-batch
        return {"vlk_job": job, "vlk_uses": pack.uses(job.request.pack.mask.tokens), "vlk_weight": pack.weight}
    return {"vlk_job": job}


def _check_one_stage(model: nn.Module) -> None:
    if (stages := backend_of(model).stages) > 1:
        raise ValueError(
            f"this model has {stages} pipeline stages, so only Megatron's schedule can run it; call score in "
            "the schedule's forward step, and cut the packs without rescore"
        )
