"""The runtime's job on a Transformers model, planned with the ranks that FSDP keeps in step."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from vlkernels.backends.transformers.generic.check import check_model
from vlkernels.backends.transformers.generic.forward import GenericForward
from vlkernels.backends.transformers.pack_sizes import retention_for
from vlkernels.backends.transformers.parts import ModelParts, Parts, head_of
from vlkernels.backends.transformers.replacement import PatchSettings
from vlkernels.backends.transformers.routers import replace_routers
from vlkernels.backends.transformers.setup_facts import setup_facts
from vlkernels.backends.transformers.tower import call_tower
from vlkernels.backends.transformers.wrappers import autocast_of, compute_device, fsdp_groups, gathers_per_call
from vlkernels.distributed.parallelism import Parallelism
from vlkernels.layout.transfers import to_device
from vlkernels.ops.module_code import has_global_hooks
from vlkernels.packing.clips import Clip
from vlkernels.packing.encoded import Features
from vlkernels.packing.tokens import POSITION
from vlkernels.runtime.balance import balance_loss
from vlkernels.runtime.job import Job, Request, is_distributed
from vlkernels.runtime.live_rows import LiveRows, live_rows
from vlkernels.runtime.planning import Lockstep, plan_job
from vlkernels.runtime.tower import is_trained
from vlkernels.runtime.weight_guard import guard_weights

AnyJob = TypeVar("AnyJob", bound="ModelJob")


class ModelJob(Job):
    settings: PatchSettings

    def __init__(self, request: Request, parts: Parts, settings: PatchSettings) -> None:
        device, is_tuned = compute_device(parts.decoder), isinstance(parts, ModelParts)
        chunked_tower = parts.tower if is_tuned else None
        super().__init__(request, parts.architecture, Parallelism(settings.cp), settings, device, chunked_tower)
        self.parts: Any = parts
        self.live: LiveRows | None = None
        self.forward: TunedForward | GenericForward
        if isinstance(parts, ModelParts):
            if not settings.has_routers:  # the model comes from a pickle of the first release
                replace_routers(parts, settings)
            self.forward, self.needs_all_rows = TunedForward(), request.router_logits or not _may_narrow(parts)
        else:
            self.forward = GenericForward(self, parts, settings)

    def connect(self) -> None:
        super().connect()
        if not self.needs_all_rows and (rows := live_rows(self.shard, self.request.rows)) is not None:
            self.live = LiveRows(self.shard, rows, self.attention_of(rows))

    def live_in(self, layer: int) -> LiveRows | None:
        """The rows that this layer goes on with after its keys and values, unless that is all of them."""
        return self.live if self.live and layer == len(self.architecture.layers) - 1 else None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, layer: int) -> Tensor:
        if (live := self.live_in(layer)) is None:
            return super().attend(q, k, v, scale, layer)
        return live.attend(q, k, v, scale, self.retention.memo(layer))

    def run(self, lm: Any) -> dict[str, Any]:
        """In place of the language model's forward. Every module is entered by its `__call__`, so hooks see it."""
        hidden, *router_logits = self.forward.hidden_states(lm, self)
        head = partial(self.forward.logits, lm)
        result: dict[str, Any] = {}
        if self.request.targets is None:
            result["logits"] = self.selection.spread(head(hidden))
        else:
            result["scores"] = self.score(head, hidden, head_of(lm, self.parts)).clone()  # FSDP warns of a view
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


class TunedForward:
    """A job's steps on a tuned family. They take the job as an argument, so that no cycle keeps its tensors alive."""

    def reserve(self, new_tokens: int) -> None:
        """Its sequences may grow to any length."""

    def connect(self, model: nn.Module) -> None:
        """`plan_job` has made the ranks' calls of the tower equally many."""

    def encode(self, lm: Any, job: ModelJob) -> dict[Clip, Features]:
        """The base model is not called, but as a unit of FSDP it may hold some of the tower's weights."""
        if isinstance(lm.model, FSDPModule):
            lm.model.unshard()
        features = job.encode_only(partial(call_tower, job.parts.tower))
        if isinstance(lm.model, FSDPModule):
            lm.model.reshard()
        return features

    def hidden_states(self, lm: Any, job: ModelJob) -> tuple[Tensor, ...]:
        """The final hidden states of the job's selected rows, and then each layer's router logits if it wants them."""
        return lm.model(vlk_job=job)

    def next_position(self, job: ModelJob, row: int) -> Tensor:
        """[axes, 1] of the token after this row of the pack."""
        position = job.request.pack.tokens[row, POSITION].max(keepdims=True) + 1
        return to_device(position, job.shard.device).expand(job.architecture.position_axes, 1)

    def step(self, lm: Any, step: "DecodeStep") -> Tensor:
        """The final hidden states of a decoding step."""
        return lm.model(vlk_job=step)[0]

    def logits(self, lm: Any, hidden: Tensor) -> Tensor:
        return lm.lm_head(hidden)


def _may_narrow(parts: ModelParts) -> bool:
    """Whether the last layer may give fewer rows than it gets: it attends, and nobody but FSDP is looking."""
    layers = parts.decoder.layers
    last = getattr(layers[-1], "_checkpoint_wrapped_module", layers[-1])
    attention = last._modules.get("self_attn")
    if attention is None or last._compiled_call_impl or len(layers) != len(parts.architecture.layers):
        return False
    if has_global_hooks():
        return False
    levels = len(getattr(parts.tower, "deepstack_visual_indexes", ()))
    hooks = [hook for module in (layers[-1], last, attention) for hook in module._forward_hooks.values()]
    modules = (getattr(hook, "__module__", None) or "" for hook in hooks)
    return len(layers) > levels and all(name.startswith("torch.distributed.fsdp") for name in modules)


class DecodeStep:
    """One new token for each of some samples, all at one `position`, [axes, 1]. `attend` and `recur` are as a job's."""

    def __init__(
        self,
        tokens: Tensor,
        position: Tensor,
        attend: Callable[..., Tensor],
        recur: Callable[..., Tensor],
        job: ModelJob,
    ) -> None:
        self.tokens, self.attend, self.recur, self.settings, self.parts = tokens, attend, recur, job.settings, job.parts
        self.positions = position.expand(-1, len(tokens))


def check_once(model: nn.Module, parts: Parts) -> None:
    """A generic model is compared with its own forward before its first pack."""
    if not isinstance(parts, ModelParts) and parts.state.findings is None:
        check_model(model, parts)


def plan_model_job(
    build: Callable[[], AnyJob], model: nn.Module, parts: Parts, head: nn.Module | None, settings: PatchSettings
) -> AnyJob:
    check_once(model, parts)
    lockstep = None
    if is_distributed():
        gathers = (part is not None and gathers_per_call(part) for part in (parts.tower, head))
        lockstep = Lockstep(fsdp_groups(model), *gathers)

    def budgeted() -> AnyJob:
        with autocast_of(model):
            job = build()
            job.retention = retention_for(job, model, parts, settings)
        return job

    job = plan_job(budgeted, Parallelism(settings.cp), partial(setup_facts, model, parts), lockstep)
    job.forward.connect(model)
    return job
