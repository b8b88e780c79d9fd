"""A group's pixels are in TransferQueue once. The other rows name the row that has them.

verl clears a group's rows together, so the pixels live exactly as long as the rows that need them.
"""

import asyncio
from typing import Any

from tensordict import TensorDict
from verl.utils import tensordict_utils as tu

from vlkernels.frameworks.wrapping import Function, around
from vlkernels.training.verl_engine.rows import media_of

_FIELD, _HERE, _THERE = "multi_modal_inputs", "vlkernels_stored_as", "vlkernels_stored_in"
_PIXELS = ("pixel_values", "pixel_values_videos")
Place = tuple[str, str]  # a partition and a key


class StoredMedia:
    """Remembers which rows of one group have its pixels."""

    def __init__(self) -> None:
        self._stored: dict[tuple[int, ...], tuple[Place, Any]] = {}  # the pixels are held, so that their ids are theirs
        self._turn = asyncio.Lock()  # a row may only name one whose put has succeeded

    async def put(self, stock: Function, keys: list[str], partition: str, fields: TensorDict, **options: object) -> Any:
        async with self._turn:
            stored, rows = dict(self._stored), []
            for key, media in zip(keys, media_of(fields), strict=True):
                pixels = tuple(id(media[name]) for name in _PIXELS if name in media)
                if pixels in stored:
                    media = {_THERE: stored[pixels][0]}
                elif pixels:
                    stored[pixels] = (partition, key), media
                    media = media | {_HERE: (partition, key)}
                rows.append(media)
            tu.assign_non_tensor_stack(fields, _FIELD, rows)
            if self._stored and "mm_processor_output" in fields:  # the same pixels again, which only the rollout read
                tu.assign_non_tensor_stack(fields, "mm_processor_output", [None] * len(keys))
            result = await stock(keys=keys, partition_id=partition, fields=fields, **options)
            self._stored = stored
            return result


def install_in_engines(engine_class: type) -> None:
    """Install in all engines, since a critic or an FSDP1 engine reads the same rows."""
    for method in ("train_batch", "infer_batch"):
        around(engine_class, method)(_with_pixels)


def _with_pixels(stock: Function, engine: object, data: TensorDict, *args: object, **kwargs: object) -> Any:
    rows = [media or {} for media in media_of(data)]
    places = [tuple(media.get(_HERE) or media.get(_THERE) or ()) for media in rows]
    if any(places):
        found = {place: media for place, media in zip(places, rows, strict=True) if _HERE in media}
        found |= {place: _fetched(*place) for place in set(places) - found.keys() if place}
        rows = [found.get(place, media) for place, media in zip(places, rows, strict=True)]
        tu.assign_non_tensor_stack(data, _FIELD, [{k: v for k, v in row.items() if k != _HERE} for row in rows])
    return stock(engine, data, *args, **kwargs)


def _fetched(partition: str, key: str) -> dict[str, Any]:
    """Get the pixels of a split group, whose row with them went to another rank or mini-batch."""
    import transfer_queue

    return media_of(transfer_queue.kv_batch_get(keys=[key], partition_id=partition, select_fields=[_FIELD]))[0]
