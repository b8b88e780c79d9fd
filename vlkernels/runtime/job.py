"""The packed forward, as the steps that a backend takes on its own library's modules.

A backend packs its samples, says in a `Request` what it wants back, and has `plan_job` build a `Job` on every rank:

    job = plan_job(lambda: Job(request, architecture, parallelism, settings, device, tower), parallelism)
    features = job.encode(run_my_tower)                    # the first pipeline stage
    hidden = job.embed(my_embedding, features)
    for level, layer in enumerate(my_layers, start=1):     # every stage: rotate by job.positions, call job.attend
        hidden = layer(hidden)
        if level < len(features):
            hidden = job.add_deepstack(hidden, features[level])
    logprobs = job.score(my_head, job.select(hidden), head_module)    # the last stage

The backend holds the loop because its modules must be entered by their own calls, for FSDP's hooks and Megatron's
schedules. Each pipeline stage plans its own job from the same pack, and takes only its own steps.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from vlkernels.distributed.attention import LocalAttention, ShardedAttention, pack_attention
from vlkernels.distributed.parallelism import Parallelism
from vlkernels.layout.mask import spans_of
from vlkernels.layout.rules import head_calls
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device
from vlkernels.ops.attention import checked_inputs
from vlkernels.ops.module_state import ModuleState
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.chunks import plan_chunks
from vlkernels.packing.clips import Clip
from vlkernels.packing.encoded import Features
from vlkernels.packing.pack import Pack
from vlkernels.packing.shard import Selection, Shard
from vlkernels.packing.tokens import FEATURE, POSITION
from vlkernels.runtime.checkpoint_policy import CheckpointPolicy
from vlkernels.runtime.feature_exchange import FeatureExchange
from vlkernels.runtime.head import chunked_logprobs
from vlkernels.runtime.recurrence import DeltaInputs, Recurrence
from vlkernels.runtime.reuse import Reuse
from vlkernels.runtime.settings import Settings
from vlkernels.runtime.tower import TowerWork, is_trained


@dataclass(frozen=True)
class Request:
    """What a call wants from a pack. For `PackedSamples`, `rows` and `targets` are its predictors and targets."""

    pack: Pack
    # The pack's tokens whose hidden states are wanted, in the shape of the answer, with NO_ROW at padding.
    rows: Ints = field(default_factory=lambda: np.empty((0, 0), dtype=np.int64))
    targets: Ints | None = (
        None  # the id whose log-prob is wanted at each; None where logits or hidden states are wanted
    )
    temperature: float = 1.0
    entropy: bool = False
    router_logits: bool = False


class Job:
    """One rank's work for a request. It is no dataclass, so that DDP and FSDP pass it on untouched.

    Its `shard` says which of the pack's tokens the rank attends for (`rows`) and holds between layers (`held`).

    Args:
        tower: None for a text model, and on a pipeline stage that has none.
        tower_is_split: whether its weights are tensor-parallel, so that those ranks must encode the same frames.
    """

    def __init__(
        self,
        request: Request,
        architecture: Architecture,
        parallelism: Parallelism,
        settings: Settings,
        device: torch.device,
        tower: nn.Module | None = None,
        tower_is_split: bool = False,
    ) -> None:
        self.request, self.architecture, self.settings, pack = request, architecture, settings, request.pack
        self.shard = shard = Shard(pack, parallelism, device, settings.backend)
        self.selection = Selection(shard, request.rows, request.targets)
        self.positions = to_device(pack.tokens[shard.rows, POSITION].T, device)[: architecture.position_axes]
        self.head_calls = head_calls(self.selection.count, architecture.vocabulary.size // parallelism.tp_size)
        if architecture.delta_net:
            self.recurrence = Recurrence(shard, architecture.delta_net)
        self.tower_work = TowerWork([], 0)
        self._known: dict[Clip, Features] = {}  # the clips that a frozen tower has encoded before
        self._reuse: Reuse | None = None
        if tower is not None:
            self._reuse = Reuse(pack.clips.clips, tower, parallelism.cp if tower_is_split else parallelism.tp_cp)
            self._known = self._reuse.known
            self._features = _exchange(shard, architecture.tower_width, tower_is_split, self._known)
            chunks = plan_chunks(self._features.pairs, settings.vision_chunk)
            # DDP waits for a gradient from every trained parameter, so there the tower runs even without frames.
            is_awaited = (is_distributed() or bool(parallelism.tp)) and is_trained(tower)
            must_run = len(pack.clips.clips) > len(self._known) or is_awaited
            self.tower_work = TowerWork(chunks, calls=max(len(chunks), int(must_run)))
        self.checkpoint_policy = CheckpointPolicy()  # a backend that knows its layers' sizes sets one from the budget
        self.position_shifts: Tensor | None = None  # [axes, shard.rows], for a generic model's wave after media
        self.needs_all_tokens = True  # whether the last layer must compute them all
        self._layer_states: dict[int, ModuleState] = {}

    def encode(self, tower: Callable[[TowerWork], Sequence[Tensor]]) -> tuple[Tensor, ...]:
        """Return the features that this rank's tokens use, and then each DeepStack level's, if there are any.

        `tower` does as `run_tower`. Every rank of TP x CP has the whole tower and other frames, so its gradients
        must be summed over TP, and reduced over CP as the other parameters' are. Of a split tower under
        sequence parallelism, it is the outputs' gradients that must be summed over TP.
        """
        known_levels = max((len(features.levels) for features in self._known.values()), default=0)
        levels: list[Any] = self._run_tower(tower) or [None] * known_levels
        for index in range(len(levels)):  # in place, so that only one level exists twice
            levels[index] = self._features.deliver(self._features.with_known(levels[index], index))
        return tuple(levels)

    def encode_only(self, tower: Callable[[TowerWork], Sequence[Tensor]]) -> dict[Clip, Features]:
        """Run the tower in place of all other steps, and return this rank's part of each clip's features."""
        levels = self._run_tower(tower, is_kept=True)
        if self._reuse is None or not self.request.pack.clips.clips:
            return {}
        origin = self._reuse.origin
        known = {clip: replace(features, origin=origin) for clip, features in self._known.items()}
        return known | self._features.by_clip(levels, origin)

    def _run_tower(self, tower: Callable[[TowerWork], Sequence[Tensor]], is_kept: bool = False) -> list[Tensor]:
        if self._reuse is None:
            return []
        with self._reuse.running(is_kept):
            levels = list(tower(self.tower_work)) if self.tower_work.calls else []
        if levels and self._reuse.store:
            self._reuse.keep(self._features.by_clip(levels, self._reuse.origin), self.request.pack.clips.merge)
        return levels

    def embed(self, embedding: Callable[[Tensor], Tensor], features: Sequence[Tensor]) -> Tensor:
        """Return [held, width]. `embedding` takes [1, length] ids to [length, width], or under SP to its slice."""
        assert features or not self.request.pack.clips.clips, "a pack with clips needs the tower's features"
        ids, rows = self.shard.text()
        text = embedding(ids)
        return self._features.add_features(text, features[0], rows) if features else text

    def add_deepstack(self, hidden: Tensor | None, level: Tensor) -> Tensor:
        """Add a level from `encode` to `hidden`, [held, width]. Without `hidden`, text tokens get zeros."""
        return self._features.add_features(hidden, level)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, layer: int) -> Tensor:
        """Attend over the pack. q, k and v are [shard.rows, this rank's heads, dim], rotated by `positions`."""
        backend = self.shard.backend
        return self._attention(*checked_inputs(q, k, v, scale, backend), backend, self.checkpoint_policy.memo(layer))

    def recur(self, inputs: DeltaInputs, layer: int) -> Tensor:
        """Run a recurrent layer, in place of `attend`, and return [shard.rows, value heads, value dim]."""
        return self.recurrence(inputs)

    def select(self, hidden: Tensor) -> Tensor:
        """Take from [held, width] the requested tokens that this context-parallel rank answers for."""
        return self.selection.take(hidden)

    def score(self, head: Callable[[Tensor], Tensor], selected: Tensor, *modules: nn.Module) -> Tensor:
        """Return the log-probs, [*request.rows.shape, 1], on every rank, or [..., 2] with the entropies.

        `head` takes [tokens, width] to logits through `modules`. Under TP it gives this rank's part of the vocabulary
        and sums its input's gradient over the ranks; under SP it first gathers their tokens.
        """
        request, shard, state = self.request, self.shard, ModuleState(*modules)
        options = request.temperature, request.entropy, self.head_calls, shard.parallelism, shard.backend
        return self.selection.spread(chunked_logprobs(head, state, selected, self.selection.targets, *options))

    def remember(self, index: int, layer: nn.Module) -> None:
        """Note a layer's state before it runs, so that a checkpoint can run it again inside `restored(index)`."""
        self._layer_states[index] = ModuleState(layer)

    def restored(self, index: int) -> AbstractContextManager[None]:
        return self._layer_states[index].restored()

    def must_match(self) -> dict[str, object]:
        """Return what the ranks of TP x CP must have in common, by the name that an error gives it."""
        request, pack = self.request, self.request.pack
        pixels = [clip.pixels for clip in pack.clips.clips]
        return {
            "grids or arguments": [clip.grid for clip in pack.clips.clips],
            "dtypes or devices of the pixels": [(part.dtype, part.device.type) for part in pixels],
            "pixels": [clip.fingerprint for clip in pack.clips.clips],
            "encoded frames": [clip in self._known for clip in pack.clips.clips],
            "token ids or positions": pack.tokens,
            "sequence lengths": spans_of(pack.mask),
            "padding, loss masks or logits_to_keep": request.rows,
            "labels": request.targets,
            "options": (request.temperature, request.entropy, request.router_logits, self.settings.all_to_all),
            "activation budgets, on or off": self.checkpoint_policy.sizes is None,
            "trained pixels": torch.is_grad_enabled() and [part.requires_grad for part in pixels],
        }

    def connect(self) -> None:
        """Set attention up. This is `plan_job`'s last step, since it communicates."""
        self._attention = self.attention_of(None)

    def attention_of(self, queries: Ints | None) -> LocalAttention | ShardedAttention:
        """Build the attention in which only these tokens of the pack are queries, or all of them."""
        shard, tp_size = self.shard, self.shard.parallelism.tp_size
        heads = self.architecture.heads // tp_size, max(1, self.architecture.kv_heads // tp_size)
        all_to_all = self.settings.all_to_all
        return pack_attention(shard.partition, shard.parallelism.cp, *heads, all_to_all, shard.device, queries)


def _exchange(shard: Shard, tower_width: int, tower_is_split: bool, known: dict[Clip, Features]) -> FeatureExchange:
    parallelism, clips, features = shard.parallelism, shard.pack.clips, shard.pack.tokens[:, FEATURE]
    options = tower_width, shard.device, shard.backend
    if tower_is_split:
        held = np.searchsorted(shard.rows, shard.held)
        return FeatureExchange(clips, features, shard.owners, parallelism.cp, *options, held=held, known=known)
    replicas = None if parallelism.sequence_parallel or parallelism.tp_size == 1 else parallelism.tp
    return FeatureExchange(clips, features, shard.slice_owners(), parallelism.tp_cp, *options, replicas, known=known)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
