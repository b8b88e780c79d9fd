"""A job's steps on a generic model, and the replacements that `patch` installs for them."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlkernels.backends.transformers.generic.attention import ONE_THREAD, DecoderPass, attention_forward
from vlkernels.backends.transformers.generic.decoder import checkpointing, layer_forward, run_decoder
from vlkernels.backends.transformers.generic.media import PackMedia
from vlkernels.backends.transformers.generic.structure import Structure, attention_modules
from vlkernels.backends.transformers.protocol import Seam
from vlkernels.backends.transformers.replacement import PatchSettings, Replacement
from vlkernels.backends.transformers.wrappers import fsdp_groups
from vlkernels.distributed.communicator import Communicator
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device
from vlkernels.ops.rows import RowMap, place_rows
from vlkernels.packing.clips import Clip
from vlkernels.packing.encoded import Features
from vlkernels.packing.pack import NO_ROW, Pack
from vlkernels.packing.tokens import FEATURE, ID, POSITION
from vlkernels.runtime.job import Job, is_distributed


class _Runnable(Protocol):
    """A job, or the check on first use."""

    def run(self, lm: PreTrainedModel) -> object: ...


def seams(lm: PreTrainedModel) -> Iterator[Seam]:
    """Yield the replacements inside the language model. Each runs the stock forward, so nothing is bypassed."""
    for layer in Structure(lm).layers:
        yield layer, layer_forward
        yield from ((module, attention_forward) for module in attention_modules(layer) if module is not layer)


def model_forward(call: Replacement, *args: object, vlk_job: _Runnable | None = None, **kwargs: object) -> object:
    """Run a job. A batch goes to the stock forward, since only the processor knows whose pixels are whose."""
    if vlk_job is not None:
        return _run(vlk_job, call.module)
    with nullcontext() if torch.compiler.is_compiling() else ONE_THREAD:
        return call.stock(*args, **kwargs)


@torch.compiler.disable
def _run(job: _Runnable, lm: PreTrainedModel) -> object:
    """Run the job eagerly, since a compiled layer's graph would hold the stock attention."""
    with ONE_THREAD, torch.compiler.set_stance("force_eager"):
        return job.run(lm)


class GenericForward:
    """The generic path's `PackForward`, whose methods are described in `protocol.py`."""

    may_narrow = False

    def __init__(self, job: Job, parts: Structure, settings: PatchSettings) -> None:
        self._parts, self._offload, self._in_pack = parts, settings.offload, _longest_sequence(job.request.pack)
        self._media = None if parts.tower is None else PackMedia(parts, job.request.pack, job.shard.device)
        self._position_tables: list[Tensor] = []  # of each prompt with media, once it is embedded
        self._groups: list[Communicator] = []
        self.reserve(0)

    def reserve(self, new_tokens: int) -> None:
        self._longest = self._in_pack + new_tokens
        self._parts.check_length(self._parts.length_limit(), self._longest)

    def connect(self, model: nn.Module) -> None:
        self._groups = fsdp_groups(model) if is_distributed() else []
        if self._media:
            self._media.keep_step(self._groups)

    def encode(self, lm: PreTrainedModel, job: Job) -> dict[Clip, Features]:
        assert self._media is not None
        return self._media.encode()

    def hidden_states(self, lm: PreTrainedModel, job: Job) -> tuple[Tensor, ...]:
        parts, shard = self._parts, job.shard
        if self._media is None:
            tokens = to_device(shard.pack.tokens[shard.rows, ID], shard.device)
        else:
            tokens = self._embeddings(self._media, job)
        positions = self._positions(job, shard.rows)
        if job.position_shifts is not None:
            positions = positions + job.position_shifts
        with checkpointing(parts, job.checkpoint_policy.choice, self._offload):
            run = DecoderPass(parts, job.attend, self._longest)
            hidden, router_logits = run_decoder(run, tokens, positions, job.request.router_logits)
        return job.select(hidden), *router_logits

    def next_positions(self, job: Job, rows: Ints) -> Tensor:
        return self._positions(job, rows, ahead=1)

    def _embeddings(self, media: PackMedia, job: Job) -> Tensor:
        shard = job.shard
        embedded, spare_features = media.embed()
        self._position_tables = [table for _, table, _ in embedded]
        ids, text_rows = shard.text()
        text = self._parts.embedding(ids)[0]
        if not (features := [one[0] for one in embedded] + spare_features):
            return text + self._awaited_by_ddp(text)
        table = torch.cat([part.to(text.dtype) for part in features])
        rows = RowMap(shard.pack.tokens[shard.rows, FEATURE], len(table), shard.device)
        return place_rows(table, rows, shard.backend, text, text_rows)

    def _awaited_by_ddp(self, like: Tensor) -> Tensor | int:
        """Return a zero that gives a trained tower zero gradients, which DDP waits for if other ranks have media."""
        if self._groups or not is_distributed() or not torch.is_grad_enabled():
            return 0
        assert self._parts.tower is not None
        trained = (parameter for parameter in self._parts.tower.parameters() if parameter.requires_grad)
        return sum(parameter.flatten()[:0].sum().to(like.dtype) for parameter in trained)

    def _positions(self, job: Job, rows: Ints, ahead: int = 0) -> Tensor:
        if self._media:
            return self._media.positions(self._position_tables, rows, ahead)
        # A pack's spare tokens have negative positions, which a learned table does not have.
        return to_device(job.request.pack.tokens[rows, POSITION].T[:1].clip(0) + ahead, job.shard.device)


def _longest_sequence(pack: Pack) -> int:
    """Return the longest sequence's length, or the last position plus one if the caller gave later ones."""
    depths = np.diff(pack.segments)[:, 0]
    for segment, parent in enumerate(pack.parents):
        depths[segment] += 0 if parent == NO_ROW else depths[parent]
    return int(max(depths.max(), pack.tokens[:, POSITION].max() + 1))
