"""The runtime's job on a Transformers model, planned with the ranks that FSDP keeps in step."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from vlkernels.distributed.parallelism import Parallelism
from vlkernels.integrations.hf.budget import retention_for
from vlkernels.integrations.hf.parts import ModelParts
from vlkernels.integrations.hf.replacement import PatchSettings
from vlkernels.integrations.hf.routers import replace_routers
from vlkernels.integrations.hf.setup_facts import setup_facts
from vlkernels.integrations.hf.wrappers import compute_device, fsdp_groups, gathers_per_call
from vlkernels.runtime.balance import balance_loss
from vlkernels.runtime.job import Job, Request, is_distributed
from vlkernels.runtime.live_rows import LiveRows, live_rows
from vlkernels.runtime.planning import AnyJob, Lockstep, plan_job


class ModelJob(Job):
    settings: PatchSettings

    def __init__(self, request: Request, parts: ModelParts, settings: PatchSettings) -> None:
        device = compute_device(parts.decoder)
        super().__init__(request, parts.architecture, Parallelism(settings.cp), settings, device, parts.tower)
        self.parts = parts
        if not settings.has_routers:  # the model comes from a pickle of the first release
            replace_routers(parts, settings)
        self.live: LiveRows | None = None
        self.needs_all_rows = request.router_logits or not _may_narrow(parts)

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
        hidden, *router_logits = lm.model(vlk_job=self)
        result: dict[str, Any] = {}
        if self.request.targets is None:
            result["logits"] = self.selection.spread(lm.lm_head(hidden))
        else:
            result["scores"] = self.score(lm.lm_head, hidden, lm.lm_head).clone()  # FSDP warns of a view
        if router_logits:
            result["aux_loss"] = balance_loss(router_logits, self.architecture.experts_per_token, self.shard)
            result["router_logits"] = router_logits
        return result


def _may_narrow(parts: ModelParts) -> bool:
    """Whether the last layer may give fewer rows than it gets: it attends, and nobody but FSDP is looking."""
    layers = parts.decoder.layers
    last = getattr(layers[-1], "_checkpoint_wrapped_module", layers[-1])
    attention = last._modules.get("self_attn")
    if attention is None or last._compiled_call_impl or len(layers) != len(parts.architecture.layers):
        return False
    levels = len(getattr(parts.tower, "deepstack_visual_indexes", ()))
    hooks = [hook for module in (layers[-1], last, attention) for hook in module._forward_hooks.values()]
    modules = (getattr(hook, "__module__", None) or "" for hook in hooks)
    return len(layers) > levels and all(name.startswith("torch.distributed.fsdp") for name in modules)


class DecodeStep:
    """One new token for each of some samples, all at one position. `attend` and `recur` are as a job's."""

    def __init__(
        self,
        tokens: Tensor,
        position: Tensor,
        attend: Callable[..., Tensor],
        recur: Callable[..., Tensor],
        job: ModelJob,
    ) -> None:
        self.tokens, self.attend, self.recur, self.settings, self.parts = tokens, attend, recur, job.settings, job.parts
        self.positions = position.expand(job.architecture.position_axes, len(tokens))


def plan_model_job(
    build: Callable[[], AnyJob], model: nn.Module, parts: ModelParts, head: nn.Module | None, settings: PatchSettings
) -> AnyJob:
    lockstep = None
    if is_distributed():
        gathers = (part is not None and gathers_per_call(part) for part in (parts.tower, head))
        lockstep = Lockstep(fsdp_groups(model), *gathers)

    def budgeted() -> AnyJob:
        job = build()
        job.retention = retention_for(job, model, parts, settings)
        return job

    return plan_job(budgeted, Parallelism(settings.cp), partial(setup_facts, model, parts.decoder), lockstep)
