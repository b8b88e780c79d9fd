"""Which requests of a decoding step share pages of the cache, and which program reads which keys.

An engine keeps its block table on the device and replays decoding as a CUDA graph. So the kernel's plan is made on the
device too, reads nothing back, and has shapes that depend on the number of requests alone.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from vlkernels.layout.rules import decode_tile_members
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device, to_numpy
from vlkernels.ops.choice import checked, uses_kernel

_NOBODY = -1
_KEY_STEP, _FEWEST_KEYS = 64, 256  # a task takes whole tiles of keys, and enough of them to be worth its parts
_H100_PROCESSORS = 132  # stands in where there is no GPU


@dataclass(frozen=True)
class Read:
    """One call of a library kernel: `batch` ranges of `keys` keys, each with an equal share of the requests."""

    own: bool  # or shared
    batch: int
    requests: Tensor | slice
    pages: Tensor | slice
    keys: int


@dataclass(frozen=True)
class DecodePlan:
    """Its tensors are int32. Two requests of 600 keys, of which 512 are shared, and tiles of two, give

        shared [512, 512]    tiles [[0, 1], [-1, -1]]    parts [[0, 3], [3, 3]]
        tasks [[0, 256, 0, 0, 1], [256, 512, 1, 0, 1], [512, 600, 2, 0, -1], [512, 600, 2, 1, -1], ...]

    A row of zeros in `tasks` or `parts` does nothing.
    """

    table: Tensor  # [requests, pages] each request's pages, in order
    lengths: Tensor  # [requests] its keys, the new one included; 0 for padding
    shared: Tensor  # [requests] how many of them it reads together with others
    tiles: Tensor  # [requests, members] those who read together, in the row of the first of them
    tasks: Tensor  # [tasks, 3 + members] first key, end key, which of its requests' parts this is, and those requests
    parts: Tensor  # [requests, 2] first part and number of parts
    room: int  # for the parts of any batch of this many requests
    page_size: int

    @cached_property
    def reads(self) -> list[Read]:
        """The plan without Triton, made on the CPU: a read for each tile, and one for each length of own keys."""
        table, lengths, shared, tiles = map(to_numpy, (self.table, self.lengths, self.shared, self.tiles))
        reads = [
            self._read(False, tile[tile != _NOBODY], table[tile[:1], : keys // self.page_size], keys)
            for tile, keys in zip(tiles, shared, strict=True)
            if tile[0] != _NOBODY
        ]
        for keys in np.setdiff1d(lengths - shared, [0]):
            requests = np.flatnonzero(lengths - shared == keys)
            columns = (shared[requests, None] + np.arange(0, keys, self.page_size)) // self.page_size
            reads.append(self._read(True, requests, table[requests[:, None], columns], keys))
        return reads

    def _read(self, own: bool, requests: Ints, pages: Ints, keys: int) -> Read:
        return Read(own, len(pages), self._index(requests), self._index(pages.ravel()), int(keys))

    def _index(self, rows: Ints) -> Tensor | slice:
        """Adjacent rows need no copy."""
        adjacent = (np.diff(rows) == 1).all()
        return slice(int(rows[0]), int(rows[-1]) + 1) if adjacent else to_device(rows, self.table.device)


@dataclass(frozen=True)
class DecodePlanner:
    page_size: int
    members: int  # requests in one query tile
    splits: int  # the keys of a step are cut into about this many tasks

    @classmethod
    def of(cls, heads: int, kv_heads: int, page_size: int, device: torch.device) -> "DecodePlanner":
        """The tasks of all KV heads make two programs per multiprocessor."""
        on_gpu = device.type == "cuda"
        processors = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else _H100_PROCESSORS
        return cls(page_size, decode_tile_members(heads, kv_heads), max(1, 2 * processors // kv_heads))

    def task_count(self, requests: int) -> int:
        return self.splits + 2 * requests

    def plan(self, table: Tensor, lengths: Tensor, backend: str) -> DecodePlan:
        """For one request or more. Entries of the table past a request's length are never used."""
        compare = _common_pages_kernel if uses_kernel("decode", backend, table) else _common_pages
        pages, tiles = self._share(compare(table, lengths // self.page_size))
        shared = pages * self.page_size
        tasks, parts = self._split(shared, tiles, lengths)
        room = self.members * self.splits + 2 * len(lengths)
        return DecodePlan(table, lengths, shared, tiles.int(), tasks.int(), parts.int(), room, self.page_size)

    def _share(self, common: Tensor) -> tuple[Tensor, Tensor]:
        """Each request takes the prefix that saves a tile the most reads: its video, and not a system prompt."""
        requests = len(common)
        places = torch.arange(self.members, device=common.device)
        nearest = common.topk(min(self.members, requests)).values  # the first is the request itself, which saves none
        savings, best = (nearest * places[: nearest.shape[1]]).max(1, keepdim=True)
        pages = nearest.gather(1, best) * (savings > 0)  # [requests, 1]

        together = (common >= pages) & (pages == pages.T) & (pages > 0)
        seat = together.tril(-1).sum(1, keepdim=True)
        tile = seat // self.members
        led = together & (tile == tile.T) & (seat % self.members == 0)
        members = torch.searchsorted(led.cumsum(1), (places + 1).repeat(requests, 1))
        return pages[:, 0], members.where(members < requests, _NOBODY)

    def _split(self, shared: Tensor, tiles: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Cut the tiles' ranges of keys, and then the requests' own, into tasks of one length."""
        requests, zeros = len(lengths), torch.zeros_like(shared)
        alone = torch.full_like(tiles, _NOBODY)
        alone[:, 0] = torch.arange(requests, device=tiles.device)
        starts, stops = torch.cat([zeros, shared]), torch.cat([shared * (tiles[:, 0] != _NOBODY), lengths])
        length = (_ceil_div((stops - starts).sum(), self.splits * _KEY_STEP) * _KEY_STEP).clamp(min=_FEWEST_KEYS)
        counts, shared_parts = _ceil_div(stops - starts, length), _ceil_div(shared, length)

        ends, task = counts.cumsum(0), torch.arange(self.task_count(requests), device=tiles.device)
        source = torch.searchsorted(ends, task, right=True).clamp(max=len(ends) - 1)
        index = task - (ends - counts)[source]
        stop = stops[source]
        start = (starts[source] + index * length).minimum(stop)  # a spare task starts where the last range stops
        bounds = [start, (start + length).minimum(stop), torch.cat([zeros, shared_parts])[source] + index]
        tasks = torch.cat([torch.stack(bounds, 1), torch.cat([tiles, alone])[source]], 1)
        parts = shared_parts + counts[requests:]
        return tasks, torch.stack([parts.cumsum(0) - parts, parts], 1)


def group_table(prompt_tokens: int, samples: int, new_tokens: int, page_size: int, device: torch.device) -> Tensor:
    """Make the block table of one group, for checks and benchmarks: the prompt's whole pages, then each sample's."""
    shared, own = prompt_tokens // page_size, -(-(prompt_tokens % page_size + new_tokens) // page_size)
    pages = torch.arange(shared + samples * own, dtype=torch.int32, device=device)
    return torch.cat([pages[:shared].expand(samples, -1), pages[shared:].view(samples, own)], 1)


def _common_pages(table: Tensor, pages: Tensor) -> Tensor:
    rows = to_numpy(table[:, : int(pages.max())])
    end = np.ones((len(rows), 1), dtype=bool)
    common = to_device(np.stack([np.hstack([rows != row, end]).argmax(1) for row in rows]), table.device).int()
    return common.minimum(pages).minimum(pages[:, None])


def _example_tables(generator: np.random.Generator, table: Tensor, pages: Tensor) -> tuple[Tensor, Tensor]:
    """More requests and pages than one program compares at once. Each row leaves the others at some page."""
    requests, columns = 18, np.arange(300)
    forks, counts = generator.integers(len(columns), size=(2, requests))
    rows = columns + (columns >= forks[:, None]) * len(columns) * np.arange(1, requests + 1)[:, None]
    return to_device(rows, table.device).to(table.dtype), to_device(counts, table.device).to(pages.dtype)


@checked("decode", "plan", _common_pages, _example_tables)
def _common_pages_kernel(table: Tensor, pages: Tensor) -> Tensor:
    from vlkernels.ops.decode import kernel

    return kernel.common_pages(table, pages)


def _ceil_div(count: Tensor, size: Tensor | int) -> Tensor:
    return (count + size - 1) // size
