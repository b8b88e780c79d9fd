"""The one small collective in which ranks learn that they have the same, valid input, so that none is left waiting."""

import hashlib
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist

from vlkernels.distributed.communicator import Communicator
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device, to_numpy

# One rank's report, in int64 words. Its size is fixed, since a rank that failed cannot know what the others send.
# Its message stands in the place of the facts.
_FAILED, _NODE, _LEADER, _COUNTS, _FACTS, _MESSAGE = 0, 1, 2, slice(3, 8), slice(8, 64), slice(8, 64)

_nodes: WeakKeyDictionary[dist.ProcessGroup, list[int]] = WeakKeyDictionary()


@dataclass(frozen=True)
class RankReport:
    """What a rank made of its input."""

    facts: Mapping[str, Any]  # named things that must be equal on all ranks: arrays, or values with a stable repr
    counts: Sequence[int] = ()  # numbers whose maximum over the ranks is wanted
    leader: int = 0  # the rank whose facts this one's must equal; data-parallel replicas have different leaders


def check_ranks(comm: Communicator, report: RankReport | Exception) -> list[int]:
    """Raise on every rank if any reports an error or the facts differ. Returns the largest of each count."""
    everyone = _all_gather(_encode(report), comm)
    _nodes[comm.group] = everyone[:, _NODE].tolist()

    if isinstance(report, Exception):
        raise report
    for rank, theirs in enumerate(everyone):
        if theirs[_FAILED]:
            message = theirs[_MESSAGE].tobytes().rstrip(b"\0").decode(errors="ignore")
            raise ValueError(f"rank {rank} refused its input: {message}")
    names = [*report.facts, "arguments"]
    differs = everyone[:, _FACTS] != everyone[everyone[:, _LEADER], _FACTS]
    if differs.any():
        first, rank = np.argwhere(differs.T)[0].tolist()
        name = names[min(first, len(names) - 1)]
        here = f" (on this one: {fact})" if isinstance(fact := report.facts.get(name), str) else ""
        raise ValueError(
            f"ranks {everyone[rank, _LEADER]} and {rank} were given different {name}{here}; every rank of a "
            "context-parallel group must set the model up alike, and make the same call with the same batch"
        )
    return everyone[:, _COUNTS].max(axis=0)[: len(report.counts)].tolist()


def nodes_of(comm: Communicator) -> list[int]:
    """A number per rank, equal for the ranks of one node. Known from the group's last agreement, or from a new one."""
    if comm.group not in _nodes:
        check_ranks(comm, RankReport({}))
    return _nodes[comm.group]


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
        words[_FACTS][: len(report.facts)] = [_digest(fact) for fact in report.facts.values()]
    return words


def _digest(fact: Any) -> int:
    data = fact.tobytes() if isinstance(fact, np.ndarray) else repr(fact).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)


def _all_gather(words: Ints, comm: Communicator) -> Ints:
    mine = to_device(words, comm.device)
    everyone = [torch.empty_like(mine) for _ in range(comm.size)]
    dist.all_gather(everyone, mine, group=comm.group)
    return to_numpy(torch.stack(everyone))
