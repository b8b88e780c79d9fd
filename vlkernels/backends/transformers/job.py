"""The runtime's job on a Transformers model, planned with the ranks that FSDP keeps in step."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlkernels.backends.transformers.pack_sizes import checkpoint_policy_for
from vlkernels.backends.transformers.protocol import Parts
from vlkernels.backends.transformers.replacement import PatchSettings
from vlkernels.backends.transformers.shared_setup import setup_to_match
from vlkernels.backends.transformers.wrappers import autocast_of, compute_device, fsdp_groups, gathers_per_call
from vlkernels.distributed.parallelism import Parallelism
from vlkernels.runtime.balance_loss import balance_loss
from vlkernels.runtime.checkpoint_policy import CheckpointPolicy
from vlkernels.runtime.job import Job, Request, is_distributed
from vlkernels.runtime.last_layer import NeededTokens, needed_tokens
from vlkernels.runtime.planning import Lockstep, plan_job
from vlkernels.runtime.tower import is_trained
from vlkernels.runtime.weight_guard import guard_weights

AnyJob = TypeVar("AnyJob", bound="ModelJob")


class ModelJob(Job):
    """`model(vlk_job=job)` calls `run` inside the model's forward, where its wrappers have done their part."""

    settings: PatchSettings

    def __init__(self, request: Request, parts: Parts, settings: PatchSettings) -> None:
        device, tower = compute_device(parts.decoder), parts.tower if parts.has_chunked_tower else None
        super().__init__(request, parts.architecture, Parallelism(settings.cp), settings, device, tower)
        self.parts = parts
        self.forward = parts.forward_for(self, settings)
        self.needs_all_tokens = request.router_logits or not self.forward.may_narrow
        self.last_layer: NeededTokens | None = None  # None if it computes all tokens

    def choose_checkpoints(self, model: nn.Module) -> CheckpointPolicy:
        return checkpoint_policy_for(self, model, self.parts, self.settings)

    def connect(self) -> None:
        super().connect()
        if not self.needs_all_tokens and (tokens := needed_tokens(self.shard, self.request.rows)) is not None:
            self.last_layer = NeededTokens(self.shard, tokens, self.attention_of(tokens))

    def needed_in(self, layer: int) -> NeededTokens | None:
        """Return the tokens that this layer goes on with after its keys and values, unless that is all of them."""
        return self.last_layer if layer == len(self.architecture.layers) - 1 else None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, layer: int) -> Tensor:
        if needed := self.needed_in(layer):
            return needed.attend(q, k, v, scale, self.checkpoint_policy.memo(layer))
        return super().attend(q, k, v, scale, layer)

    def run(self, lm: PreTrainedModel) -> dict[str, Any]:
        """Return "logits" or "logprobs" and, if the request wants them, "router_logits" and "aux_loss"."""
        hidden, *router_logits = self.forward.hidden_states(lm, self)
        head = self.parts.logits
        result: dict[str, Any] = {}
        if self.request.targets is None:
            result["logits"] = self.selection.spread(head(hidden))
        else:
            result["logprobs"] = self.score(head, hidden, self.parts.head).clone()  # FSDP warns of a view
        self.guard(lm, [*result.values(), *router_logits])
        if router_logits:
            result["aux_loss"] = balance_loss(router_logits, self.architecture.experts_per_token, self.shard)
            result["router_logits"] = router_logits
        return result

    def guard(self, model: nn.Module, outputs: list[Tensor]) -> None:
        """Make backward raise if a weight that it reads has changed. It reads none of a tower that learns nothing."""
        tower, clips = self.parts.tower, self.request.pack.clips.clips
        if torch.is_grad_enabled():
            is_read = tower is None or is_trained(tower) or any(clip.pixels.requires_grad for clip in clips)
            unread = set() if is_read else set(tower.modules())
            guard_weights((module for module in model.modules() if module not in unread), outputs)


def plan_model_job(
    build: Callable[[], AnyJob], model: nn.Module, parts: Parts, head: nn.Module | None, settings: PatchSettings
) -> AnyJob:
    """Do as `plan_job`, and choose the job's checkpoints. `head` is None if the job does not call it in chunks."""
    parts.check_on_first_use(model)
    lockstep = None
    if is_distributed():
        tower_gathers, head_gathers = (part is not None and gathers_per_call(part) for part in (parts.tower, head))
        lockstep = Lockstep(fsdp_groups(model), tower_gathers, head_gathers)

    def build_within_budget() -> AnyJob:
        with autocast_of(model):
            job = build()
            job.checkpoint_policy = job.choose_checkpoints(model)
        return job

    job = plan_job(build_within_budget, Parallelism(settings.cp), partial(setup_to_match, model, parts), lockstep)
    job.forward.connect(model)
    return job
