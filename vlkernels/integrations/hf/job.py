"""Planning one packed forward on the host, with every rank's consent, before any kernel starts."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, is_grad_enabled, nn

from vlkernels.distributed.agreement import Report, agree, nodes_of
from vlkernels.distributed.all_to_all import best_ulysses_size
from vlkernels.distributed.attention import ShardedAttention
from vlkernels.distributed.communicator import Communicator
from vlkernels.host_data import usable_beside
from vlkernels.integrations.hf.inputs import NeedsStockPath
from vlkernels.integrations.hf.replacement import Settings
from vlkernels.integrations.hf.setup_facts import setup_facts
from vlkernels.integrations.hf.tower import TowerWork, is_trained
from vlkernels.integrations.hf.wrappers import compute_device, fsdp_groups, gathers_per_call
from vlkernels.layout.mask import spans_of
from vlkernels.layout.spans import Ints
from vlkernels.ops.attention import checked_inputs
from vlkernels.ops.attention.registered import attention_forward
from vlkernels.ops.module_state import ModuleState
from vlkernels.packing.chunks import plan_chunks
from vlkernels.packing.pack import Pack
from vlkernels.packing.shard import Selection, Shard
from vlkernels.runtime.head import head_calls


@dataclass(frozen=True)
class Request:
    """What a call wants from a pack."""

    pack: Pack
    rows: Ints  # the pack rows whose hidden states are wanted, in the shape of the answer
    targets: Ints | None = None  # the token to score at each; None where logits or hidden states are wanted
    temperature: float = 1.0
    entropy: bool = False
    router_logits: bool = False


class Step:
    """One new token for each of some samples, all at one position. `attend` is as a job's."""

    def __init__(self, tokens: Tensor, position: int, attend: Callable[..., Tensor], settings: Settings) -> None:
        self.tokens, self.position, self.attend, self.settings = tokens, position, attend, settings


class Job:
    """One rank's work for a request. It is no dataclass, so that DDP and FSDP pass it on untouched."""

    def __init__(self, request: Request, base: Any, settings: Settings) -> None:
        self.request, self.config, self.settings = request, base.config, settings
        device = compute_device(base.language_model)
        self.shard = Shard(request.pack, settings.comm, self.config.vision_config.hidden_size, device, settings.backend)
        self.selection = Selection(self.shard, request.rows, request.targets)
        chunks = plan_chunks(self.shard.pairs, settings.vision_chunk)
        # DDP waits for a gradient from every trained parameter, so there the tower runs even without frames.
        must_run = bool(request.pack.clips.clips) or (_is_distributed() and is_trained(base.visual))
        self.tower = TowerWork(chunks, calls=max(len(chunks), int(must_run)))
        self.head_calls = head_calls(self.selection.count, self.config.text_config.vocab_size)
        self._sharded: ShardedAttention | None = None
        self._layer_states: dict[int, ModuleState] = {}

    def remember(self, layer: Any) -> None:
        self._layer_states[layer.self_attn.layer_idx] = ModuleState(layer)

    def restored(self, layer: Any) -> AbstractContextManager[None]:
        """`layer` may be the one inside the wrapper that was remembered."""
        return self._layer_states[layer.self_attn.layer_idx].restored()

    def connect(self) -> None:
        if (comm := self.shard.comm) is not None:
            text = self.config.text_config
            picked = best_ulysses_size(nodes_of(comm), text.num_attention_heads, text.num_key_value_heads)
            ulysses_size = self.settings.all_to_all or picked
            self._sharded = ShardedAttention(self.shard.partition, comm, ulysses_size, self.shard.device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, layer: int) -> Tensor:
        backend = self.shard.backend
        q, k, v, scale = checked_inputs(q, k, v, scale, backend)
        if self._sharded is not None:
            return self._sharded(q, k, v, scale, backend)
        return attention_forward(q, k, v, usable_beside(self.request.pack.mask._table, q), scale, backend)[0]

    def facts(self) -> dict[str, Any]:
        request, pack = self.request, self.request.pack
        pixels = [clip.pixels for clip in pack.clips.clips]
        return {
            "grids or arguments": [clip.grid for clip in pack.clips.clips],
            "dtypes or devices of the pixels": [(part.dtype, part.device.type) for part in pixels],
            "pixels": [clip.fingerprint for clip in pack.clips.clips],
            "token ids or positions": pack.tokens,
            "sequence lengths": spans_of(pack.mask),
            "padding or logits_to_keep": request.rows,
            "labels": request.targets,
            "options": (request.temperature, request.entropy, request.router_logits, self.settings.all_to_all),
            "trained pixels": is_grad_enabled() and [part.requires_grad for part in pixels],
        }


def plan_job(
    read: Callable[[], Request],
    model: nn.Module,
    base: Any,
    head: nn.Module | None,
    settings: Settings,
    kind: Callable[[Request, Any, Settings], Job] = Job,
) -> Job:
    """Plan what `read` asks for. An error on one rank, or a need for the stock path, reaches all that move in step."""
    groups = _groups_in_step(model, settings.comm)
    job, failure, facts = None, None, {}
    fallback = NeedsStockPath("another rank's call cannot be served by the packed path")
    try:
        if settings.comm:
            facts = setup_facts(model, base)
        job = kind(read(), base, settings)
    except NeedsStockPath as reason:
        fallback = reason
    except Exception as error:
        failure = error

    counts = [job.tower.calls, job.head_calls, 0] if job else [0, 0, 1]
    for index, group in enumerate(groups):
        report = Report({}, counts)
        if index == 0 and settings.comm:
            leader = dist.get_group_rank(group.group, dist.get_global_rank(settings.comm.group, 0))
            report = Report(facts | (job.facts() if job else {"arguments": str(fallback)}), counts, leader)
        try:
            counts = agree(group, failure or report)
        except Exception as error:
            failure = error
    tower_calls, most_head_calls, any_falls_back = counts
    if failure or any_falls_back or job is None:
        raise failure or fallback

    if gathers_per_call(base.visual):
        job.tower.calls = tower_calls
    if head is not None and gathers_per_call(head):
        job.head_calls = most_head_calls
    job.connect()
    return job


def _groups_in_step(model: nn.Module, comm: Communicator | None) -> list[Communicator]:
    """The groups to agree in. The first holds the context-parallel group, and is usually the only one."""
    groups = fsdp_groups(model) if _is_distributed() else []
    if comm is None or (groups and _ranks_of(comm) <= _ranks_of(groups[0])):
        return groups
    return [comm, *groups]


def _ranks_of(comm: Communicator) -> set[int]:
    return set(dist.get_process_group_ranks(comm.group))


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
