"""A job's steps on a generic model, and the replacements that `patch` installs for them."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vlkernels.backends.transformers.generic.attention import ONE_THREAD, Pass, attention_forward
from vlkernels.backends.transformers.generic.decoder import checkpointing, layer_forward, run_decoder
from vlkernels.backends.transformers.generic.media import PackMedia
from vlkernels.backends.transformers.generic.parts import GenericParts, attention_modules
from vlkernels.backends.transformers.generic.stock import logits_of
from vlkernels.backends.transformers.replacement import PatchSettings, Replacement
from vlkernels.backends.transformers.wrappers import fsdp_groups
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device
from vlkernels.ops.rows import RowMap, place_rows
from vlkernels.packing.clips import Clip
from vlkernels.packing.encoded import Features
from vlkernels.packing.pack import NO_ROW, Pack
from vlkernels.packing.tokens import FEATURE, ID, POSITION
from vlkernels.runtime.job import Job, is_distributed


def seams(parts: GenericParts) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    """The modules whose forwards are replaced. Each replacement runs the stock one, so nothing is bypassed."""
    yield parts.lm, model_forward
    for layer in parts.layers:
        yield layer, layer_forward
        yield from ((module, attention_forward) for module in attention_modules(layer) if module is not layer)


def model_forward(call: Replacement, *args: Any, vlk_job: Any = None, **kwargs: Any) -> Any:
    """A batch goes to the stock forward, since only the processor knows which of its pixels belong to which row."""
    if vlk_job is not None:
        return _run(vlk_job, call.module)
    with nullcontext() if torch.compiler.is_compiling() else ONE_THREAD:
        return call.stock(*args, **kwargs)


@torch.compiler.disable
def _run(job: Any, lm: nn.Module) -> Any:
    """A compiled layer runs eagerly too, since its graph would hold the stock attention."""
    with ONE_THREAD, torch.compiler.set_stance("force_eager"):
        return job.run(lm)


class GenericForward:
    """For one job, with the methods of `hf.job.TunedForward`."""

    def __init__(self, job: Job, parts: GenericParts, settings: PatchSettings) -> None:
        self._parts, self._offload, self._longest = parts, settings.offload, _longest_sequence(job.request.pack)
        self._media = None if parts.tower is None else PackMedia(parts, job.request.pack, job.shard.device)
        self._position_tables: list[Tensor] = []  # of each prompt with media, once it is embedded
        self._groups: list[Any] = []
        self.reserve(0)

    def reserve(self, new_tokens: int) -> None:
        """Check now, when an error reaches all ranks, that the sequences may grow by so many tokens."""
        self._longest += new_tokens
        for limit in sorted({*self._parts.findings.limits, *self._parts.rotary_limits()}, key=repr):
            limit.check(self._parts.name, self._longest)

    def connect(self, model: nn.Module) -> None:
        self._groups = fsdp_groups(model) if is_distributed() else []
        if self._media:
            self._media.keep_step(self._groups)

    def encode(self, lm: Any, job: Job) -> dict[Clip, Features]:
        assert self._media is not None
        return self._media.encode()

    def hidden_states(self, lm: Any, job: Job) -> tuple[Tensor, ...]:
        parts, shard = self._parts, job.shard
        if self._media is None:
            tokens = to_device(shard.pack.tokens[shard.rows, ID], shard.device)
        else:
            tokens = self._embeddings(self._media, job)
        with checkpointing(parts, job.retention.choice, self._offload):
            run = Pass(parts, job.attend, self._longest)
            hidden, router_logits = run_decoder(
                run, tokens, self._positions(job, shard.rows), job.request.router_logits
            )
        return job.select(hidden), *router_logits

    def next_position(self, job: Job, row: int) -> Tensor:
        """[axes, 1] of the token after this row of the pack."""
        return self._positions(job, np.array([row]), ahead=1)

    def step(self, lm: Any, step: Any) -> Tensor:
        inputs = step.tokens if self._media is None else self._parts.embedding(step.tokens[None])[0]
        return run_decoder(Pass(self._parts, step.attend, self._longest, looks=False), inputs, step.positions)[0]

    def logits(self, lm: Any, hidden: Tensor) -> Tensor:
        return logits_of(self._parts, hidden)

    def _embeddings(self, media: PackMedia, job: Job) -> Tensor:
        shard = job.shard
        embedded, in_vain = media.embed()
        self._position_tables = [table for _, table, _ in embedded]
        ids, text_rows = shard.text()
        text = self._parts.embedding(ids)[0]
        if not (features := [one[0] for one in embedded] + in_vain):
            return text + self._awaited_by_ddp(text)
        table = torch.cat([part.to(text.dtype) for part in features])
        rows = RowMap(shard.pack.tokens[shard.rows, FEATURE], len(table), shard.device)
        return place_rows(table, rows, shard.backend, text, text_rows)

    def _awaited_by_ddp(self, like: Tensor) -> Tensor | int:
        """A zero that gives a trained tower zero gradients, which DDP waits for while other ranks have media."""
        if self._groups or not is_distributed() or not torch.is_grad_enabled():
            return 0
        assert self._parts.tower is not None
        trained = (parameter for parameter in self._parts.tower.parameters() if parameter.requires_grad)
        return sum(parameter.flatten()[:0].sum().to(like.dtype) for parameter in trained)

    def _positions(self, job: Job, rows: Ints, ahead: int = 0) -> Tensor:
        if self._media:
            return self._media.positions(self._position_tables, rows, ahead)
        # A pack's spare rows have negative positions, which a learned table does not have.
        return to_device(job.request.pack.tokens[rows, POSITION].T[:1].clip(0) + ahead, job.shard.device)


def _longest_sequence(pack: Pack) -> int:
    """In tokens, or in positions where the caller gave later ones."""
    depths = np.diff(pack.segments)[:, 0]
    for segment, parent in enumerate(pack.parents):
        depths[segment] += 0 if parent == NO_ROW else depths[parent]
    return int(max(depths.max(), pack.tokens[:, POSITION].max() + 1))
