"""Megatron's own layout of a batch, as a mask and a partition."""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from vlkernels.layout.mask import Mask
from vlkernels.layout.partition import Partition
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device, to_numpy

if TYPE_CHECKING:
    from megatron.core.packed_seq_params import PackedSeqParams


_OFFSETS = ("cu_seqlens_q", "cu_seqlens_q_padded", "cu_seqlens_kv", "cu_seqlens_kv_padded")


@dataclass(frozen=True)
class TokenLayout:
    partition: Partition
    padding: Tensor | None  # [the rank's tokens] True at padding, if the batch has any


@lru_cache(maxsize=16)
def batch_layout(local_tokens: int, ranks: int, causal: bool) -> TokenLayout:
    """Describe an sbhd batch, which attention sees as one sequence."""
    lengths = np.array([local_tokens * ranks])
    return TokenLayout(Partition(Mask(lengths.tolist(), None, causal), ranks, _zigzag(lengths, ranks)), None)


def packed_layout(
    params: "PackedSeqParams", local_tokens: int, rank: int, ranks: int, causal: bool, device: torch.device
) -> TokenLayout:
    """Describe a thd batch. The result is kept on `params`, so the offsets are read from the device only once."""
    offsets = [getattr(params, name, None) for name in _OFFSETS]
    versions = [(id(x), 0 if x.is_inference() else x._version) for x in offsets if x is not None]
    key = (versions, local_tokens, rank, ranks, causal)
    known = getattr(params, "_vlkernels_layout", None)
    if known is None or known[0] != key:
        real, stored = _lengths(*(None if x is None else to_numpy(x).astype(np.int64).ravel() for x in offsets))
        layout = _packed_layout(real, stored, local_tokens, rank, ranks, causal, device)
        known = params._vlkernels_layout = key, layout, offsets  # held, so that their ids stay theirs
    return known[1]


def _lengths(
    real: Ints | None, padded: Ints | None, real_keys: Ints | None, padded_keys: Ints | None
) -> tuple[Ints, Ints]:
    """Return each sequence's real length, and the room that it takes."""
    if real is None:
        raise ValueError("packed_seq_params is thd, but has no cu_seqlens_q; pass the sequences' offsets")
    for queries, keys in ((real, real_keys), (padded, padded_keys)):
        if keys is not None and queries is not None and not np.array_equal(queries, keys):
            raise ValueError("cu_seqlens_q and cu_seqlens_kv differ; CoreAttention supports self-attention only")
    padded = real if padded is None else padded
    if real.shape != padded.shape or padded[0] or (np.diff(real) < 0).any() or (np.diff(real) > np.diff(padded)).any():
        raise ValueError(
            f"cu_seqlens_q is {real.tolist()} and its padded form {padded.tolist()}; "
            "they must rise from 0, with room for each sequence in the padded one"
        )
    return np.diff(real), np.diff(padded)


def _packed_layout(
    real: Ints, stored: Ints, local_tokens: int, rank: int, ranks: int, causal: bool, device: torch.device
) -> TokenLayout:
    owners = _zigzag(stored, ranks)
    tail = local_tokens - len(owners) // ranks  # tokens after the last sequence, on each rank
    if tail < 0:
        raise ValueError(
            f"cu_seqlens_q covers {len(owners)} tokens, but {ranks} ranks hold {local_tokens} each; "
            "pass the offsets of the whole pack, and each rank's share of its tokens"
        )
    owners = np.concatenate([owners, np.repeat(np.arange(ranks), tail)])
    # Padding is a segment of its own, so whatever it holds reaches no real token.
    lengths = np.concatenate([np.stack([real, stored - real], axis=1).ravel(), [0, tail * ranks]])
    padding = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)[owners == rank]
    partition = Partition(Mask(lengths.tolist(), None, causal), ranks, owners)
    return TokenLayout(partition, to_device(padding, device) if padding.any() else None)


def _zigzag(lengths: Ints, ranks: int) -> Ints:
    """Return each token's rank. Rank r has pieces r and 2 * ranks - 1 - r of every sequence."""
    if ranks == 1:
        return np.zeros(lengths.sum(), dtype=np.int64)
    if len(uneven := lengths[lengths % (2 * ranks) != 0]):
        raise ValueError(
            f"Megatron's layout cuts each sequence into {2 * ranks} equal pieces, but one has {uneven[0]} tokens; "
            "pad it, or split the pack with vlkernels.partition and pass partitioned(model, partition)"
        )
    order = np.concatenate([np.arange(ranks), np.arange(ranks)[::-1]])
    return np.repeat(np.tile(order, len(lengths)), np.repeat(lengths // (2 * ranks), 2 * ranks))
