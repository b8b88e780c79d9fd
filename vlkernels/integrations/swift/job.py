"""One rank's part of a pack under tensor, sequence and context parallelism."""

from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor

from vlkernels.distributed.agreement import Report, agree, nodes_of
from vlkernels.distributed.communicator import Communicator, gather_for_one_loss
from vlkernels.host_data import to_device
from vlkernels.integrations.swift.groups import Group
from vlkernels.layout.mask import spans_of
from vlkernels.layout.partition import owners_of, partition
from vlkernels.layout.spans import Ints
from vlkernels.packing.tokens import POSITION
from vlkernels.runtime.features import FeatureExchange


class Job:
    """A context-parallel rank holds `rows` of the pack. They are cut into one slice per tensor-parallel rank.

    With sequence parallelism a rank's hidden states are its slice. Without, they are all of `rows`, and the slices
    only say which rank receives which frame features.
    """

    def __init__(self, group: Group, config: Any, device: torch.device) -> None:
        self.group, self.device, self.sequence_parallel = group, device, config.sequence_parallel
        self.tp = Communicator(parallel_state.get_tensor_model_parallel_group())
        self.cp = Communicator(parallel_state.get_context_parallel_group())
        self.tp_cp = Communicator(parallel_state.get_tensor_and_context_parallel_group())
        assert self.tp_cp.rank == self.cp.rank * self.tp.size + self.tp.rank, "Megatron's default order of ranks"
        self._agree()

        self.partition = partition(group.pack.mask, self.cp.size)
        self.owners = owners_of(self.partition)
        self.rows = np.flatnonzero(self.owners == self.cp.rank)
        self.slices = np.array_split(self.rows, self.tp.size)
        self.held = self.slices[self.tp.rank] if self.sequence_parallel else self.rows
        self.positions = to_device(group.pack.tokens[self.rows, POSITION].T[:, None], device)  # [3, 1, rows]

    def frame_shard(self, tower_width: int) -> FeatureExchange:
        """The frame pairs that this rank encodes, out of all the tensor- and context-parallel ranks."""
        slice_owners = np.empty_like(self.owners)
        for rank in range(self.cp.size):
            for place, rows in enumerate(np.array_split(np.flatnonzero(self.owners == rank), self.tp.size)):
                slice_owners[rows] = rank * self.tp.size + place
        peers = self.tp_cp if self.tp_cp.size > 1 else None
        return FeatureExchange(
            self.group.pack.clips, self.group.pack.tokens[:, 1], slice_owners, peers, tower_width, self.device, "auto"
        )

    def from_slice(self, values: Tensor) -> Tensor:
        """[this rank's slice, width] -> [held, width]"""
        if self.sequence_parallel or self.tp.size == 1:
            return values
        return gather_for_one_loss(values, [len(rows) for rows in self.slices], self.tp)

    def among_held(self, rows: Ints) -> Ints:
        return np.searchsorted(self.held, rows)

    def _agree(self) -> None:
        """Every rank decodes the videos itself, so check that they got the same."""
        pack = self.group.pack
        if self.tp_cp.size > 1:
            facts = {
                "token ids or positions": pack.tokens,
                "sequence lengths": spans_of(pack.mask),
                "frames": [clip.fingerprint for clip in pack.clips.clips],
            }
            agree(self.tp_cp, Report(facts))
        for peers in (self.tp, self.cp):
            if peers.size > 1:
                nodes_of(peers)  # once: NCCL needs a collective of a whole group before sends that some ranks sit out
