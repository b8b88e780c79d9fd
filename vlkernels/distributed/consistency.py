"""The consistency check across ranks: one small collective that raises on all ranks or none, so that none hangs."""

import hashlib
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist

from vlkernels.distributed.communicator import Communicator
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device, to_numpy

Groups = Communicator | Sequence[Communicator] | None  # None, like an empty sequence, is this rank alone

# The fields of one rank's report, in int64 words. Its size is fixed, since a rank that failed cannot know what the
# others send. An error's message takes the place of the digests.
_FAILED, _NODE, _LEADER, _COUNTS, _DIGESTS, _MESSAGE = 0, 1, 2, slice(3, 8), slice(8, 64), slice(8, 64)

_nodes: WeakKeyDictionary[dist.ProcessGroup, list[int]] = WeakKeyDictionary()


@dataclass(frozen=True)
class RankReport:
    """What one rank brings to the check."""

    must_match: Mapping[str, object] = field(default_factory=dict)  # arrays, or values with a stable repr, by name
    counts: Sequence[int] = ()  # up to five numbers whose maximum over the ranks is wanted
    leader: int = 0  # the rank that this one must match; data-parallel replicas have different leaders


def check_ranks(groups: Groups, report: RankReport | Exception) -> list[int]:
    """Raise on every rank if any reports an error or a mismatch, and otherwise return the maximum of each count.

    Several groups, such as the dimensions of a device mesh, are asked in turn, so errors and maxima reach every rank
    that they connect. `must_match` is compared within the first group only.
    """
    for comm in [groups] if isinstance(groups, Communicator) else groups or []:
        try:
            report = RankReport(counts=_check_group(comm, report))
        except Exception as error:  # the next group's ranks are waiting to hear of it
            report = error
    if isinstance(report, Exception):
        raise report
    return list(report.counts)


@contextmanager
def failing_together(groups: Groups) -> Iterator[None]:
    """Raise on every rank if the block raises on any."""
    try:
        yield
    except Exception as error:
        check_ranks(groups, error)
    else:
        check_ranks(groups, RankReport())


def nodes_of(comm: Communicator) -> list[int]:
    """Return a number for each rank, equal for the ranks of one node. It is a collective until the first check."""
    if comm.group not in _nodes:
        check_ranks(comm, RankReport())
    return _nodes[comm.group]


def _check_group(comm: Communicator, report: RankReport | Exception) -> list[int]:
    everyone = _all_gather(_encode(report), comm)  # [ranks, words]
    _nodes[comm.group] = everyone[:, _NODE].tolist()

    if isinstance(report, Exception):
        raise report
    for rank, theirs in enumerate(everyone):
        if theirs[_FAILED]:
            message = theirs[_MESSAGE].tobytes().rstrip(b"\0").decode(errors="ignore")
            raise ValueError(f"rank {rank} refused its input: {message}")
    differs = everyone[:, _DIGESTS] != everyone[everyone[:, _LEADER], _DIGESTS]
    if differs.any():
        index, rank = np.argwhere(differs.T)[0].tolist()
        name = list(report.must_match)[index] if index < len(report.must_match) else "arguments"
        value = report.must_match.get(name)
        here = f" (on this one: {value})" if isinstance(value, str) else ""
        raise ValueError(
            f"ranks {everyone[rank, _LEADER]} and {rank} were given different {name}{here}; every rank of a "
            "context-parallel group must set the model up alike, and make the same call with the same batch"
        )
    return everyone[:, _COUNTS].max(axis=0)[: len(report.counts)].tolist()


def _encode(report: RankReport | Exception) -> Ints:
    words = np.zeros(_MESSAGE.stop, dtype=np.int64)
    words[_NODE] = _digest((socket.gethostname(), os.environ.get("GROUP_RANK")))
    if isinstance(report, Exception):
        room = words[_MESSAGE].nbytes
        words[_FAILED] = 1
        words[_MESSAGE] = np.frombuffer(str(report).encode()[:room].ljust(room, b"\0"), dtype=np.int64)
    else:
        words[_LEADER] = report.leader
        words[_COUNTS][: len(report.counts)] = report.counts
        words[_DIGESTS][: len(report.must_match)] = [_digest(value) for value in report.must_match.values()]
    return words


def _digest(value: object) -> int:
    data = value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)


def _all_gather(words: Ints, comm: Communicator) -> Ints:
    mine = to_device(words, comm.device)
    everyone = [torch.empty_like(mine) for _ in range(comm.size)]
    dist.all_gather(everyone, mine, group=comm.group)
    return to_numpy(torch.stack(everyone))
