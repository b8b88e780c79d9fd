"""Moving rows between the data-parallel actors, after slime's scheduler has scattered the groups over them.

No flag reaches that scheduler: Ray has bound it before it loads any of the user's code.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.objects import all_gather_objects, all_to_all_objects
from vlkernels.integrations.slime.prompts import KEY, SharedPrompt
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.clips import read_integers
from vlkernels.packing.sample import Sample
from vlkernels.training.balancing import NO_LIMITS, PackLimits
from vlkernels.training.dispatching import RowInfo, dispatch
from vlkernels.training.payloads import MediaPayloads
from vlkernels.training.store import SampleStore

MEDIA = "multimodal_train_inputs"
_FOR_THE_ROLLOUT = ("raw_reward", "global_batch_sizes", "num_microbatches", "micro_batch_indices")
_NOT_READ = ("mm_token_type_ids",)  # agents that add turns leave it as it was


@dataclass
class Row:
    """One sequence, with all that must move with it."""

    fields: dict[str, Any]  # its entry in each of slime's lists
    step: int
    micro_batch: tuple[int, int]  # the rank that slime gave it to, and its micro-batch there
    group: bytes
    media: dict[str, Any] | SharedPrompt

    @property
    def length(self) -> int:
        return self.fields["total_lengths"]

    def info(self, keeps_micro_batch: bool) -> RowInfo:
        prompt_length = self.length - self.fields["response_lengths"]
        micro_batch = self.micro_batch if keeps_micro_batch else None
        return RowInfo(self.step, self.group, prompt_length, self.length, micro_batch)


def take_rows(data: dict[str, Any], architecture: Architecture, rank: int) -> list[Row]:
    """Remove from an actor's `rollout_data` whatever it has for each row, and return that."""
    count, batches = len(data["tokens"]), enumerate(data["micro_batch_indices"])
    places = {
        row: (step, (rank, number))
        for step, size in enumerate(data["num_microbatches"])
        for number, batch in islice(batches, size)
        for row in batch
    }
    all_media = data.pop(MEDIA, [None] * count)
    names = [name for name, value in data.items() if name not in _FOR_THE_ROLLOUT and _has_length(value, count)]
    columns = {name: data.pop(name) for name in names}
    data |= {name: column[:0] for name, column in columns.items()}  # of the right kind, for `put_rows`
    store, payloads, rows = SampleStore(architecture), MediaPayloads(), []
    for index, media in enumerate(all_media):
        fields = {name: _item(column[index]) for name, column in columns.items()}
        if media and KEY in media:
            if len(media) > 1:
                raise ValueError(
                    f"a shared prompt's {MEDIA} also has {sorted(media.keys() - {KEY})}; "
                    "do not call share_prompt for samples that get more images later"
                )
            rows.append(Row(fields, *places[index], media[KEY].group, media[KEY]))
        else:
            sample = _read(store, fields, media)  # slime gives its actors no ids of groups
            group = store.group_key(sample, sample.length - fields["response_lengths"])
            rows.append(Row(fields, *places[index], group, payloads.media_of(sample)))
    return rows


def put_rows(data: dict[str, Any], rows: Sequence[Row]) -> None:
    for name in rows[0].fields:
        values = [row.fields[name] for row in rows]
        data[name] = data[name].new_tensor(values) if torch.is_tensor(data[name]) else values


def exchange_rows(
    rows: Sequence[Row], comm: Communicator, whole_micro_batches: bool = False, limits: PackLimits = NO_LIMITS
) -> list[Row]:
    """Return this rank's rows, in whole groups or else in slime's whole micro-batches. A row stays in its step."""
    everyone = all_gather_objects([row.info(whole_micro_batches) for row in rows], comm)
    mine = dict(enumerate(rows, start=sum(map(len, everyone[: comm.rank]))))  # by index among all ranks' rows
    assigned = dispatch(list(chain(*everyone)), comm.size, limits=limits)
    leaving = [[mine[index] for index in indexes if index in mine] for indexes in assigned]
    staying, leaving[comm.rank] = leaving[comm.rank], []
    return [*staying, *chain(*all_to_all_objects(leaving, comm))]


def read_rows(rows: Sequence[Row], architecture: Architecture) -> list[Sample]:
    import ray

    store = SampleStore(architecture)
    shared = {row.group: row.media.media for row in rows if isinstance(row.media, SharedPrompt)}
    fetched = dict(zip(shared, ray.get(list(shared.values())), strict=True))
    return [_read(store, row.fields, fetched.get(row.group, row.media), row.group) for row in rows]


def _read(
    store: SampleStore, fields: dict[str, Any], media: dict[str, Any] | None, group: bytes | None = None
) -> Sample:
    """Read a row. As in slime, a response's masked tokens are scored too, but not a later turn's placeholders."""
    ids, vocabulary = read_integers(fields["tokens"], "tokens"), store.architecture.vocabulary
    scored = ~np.isin(ids[len(ids) - fields["response_lengths"] :], [vocabulary.image, vocabulary.video])
    if not scored.all():
        scored |= read_integers(fields["loss_masks"], "loss_masks") != 0
    media = {name: value for name, value in (media or {}).items() if name not in _NOT_READ}
    return store.read(ids, scored, media, group=group)


def _has_length(value: object, count: int) -> bool:
    return isinstance(value, list | torch.Tensor) and len(value) == count


def _item(value: object) -> Any:
    return value.item() if isinstance(value, torch.Tensor) and not value.ndim else value
