"""A digest of every pixel of a clip, by which equal clips are found and ranks compare theirs."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

from vlkernels.layout.spans import offsets_of
from vlkernels.layout.transfers import has_values, to_device, to_numpy

_BLOCK_BYTES = 2**25  # read at a time, which bounds the temporaries


class Digests:
    """Digests the clips that lie end to end in one tensor, `lengths` rows each, when one is first asked for."""

    def __init__(self, pixels: Tensor, lengths: Sequence[int], salt: bytes = b"") -> None:
        self._pixels, self._bounds, self._salt = pixels, offsets_of(np.array(lengths, dtype=np.int64)), salt

    def of(self, index: int) -> bytes:
        if not has_values(self._pixels):
            return b""
        digest = xxhash.xxh3_128(self._salt)
        with unset_fake_temporarily():
            for block in _blocks(self._cpu_rows[self._bounds[index] : self._bounds[index + 1]]):
                digest.update(to_numpy(block.contiguous().view(torch.uint8)).data)
        return digest.digest()

    @cached_property
    def _cpu_rows(self) -> Tensor:
        """The pixels or, from a GPU, 8 bytes for each row, in one read for all the clips."""
        return self._pixels.detach() if self._pixels.is_cpu else row_checksums(self._pixels.detach()).cpu()


def row_checksums(pixels: Tensor) -> Tensor:
    """Return int64 [rows]: each row's 32-bit words times random odd numbers, summed modulo 2^64.

    Rows that differ in one word never collide, and others once in 2^32 at worst. `torch.hash_tensor` is an XOR of
    the values, which is blind to a mark that has moved.
    """
    row_bytes = pixels[0].numel() * pixels.element_size()
    word = torch.uint8 if row_bytes % 4 else torch.int32
    factors = np.random.PCG64(0).random_raw(row_bytes // word.itemsize).view(np.int64) | 1
    weights = to_device(factors, pixels.device)
    # Cloned, since a view as words must be contiguous and aligned.
    blocks = (block.clone(memory_format=torch.contiguous_format).flatten(1) for block in _blocks(pixels))
    return torch.cat([(block.view(word) * weights).sum(1) for block in blocks])


def _blocks(rows: Tensor) -> Sequence[Tensor]:
    return rows.split(max(1, _BLOCK_BYTES // (rows[0].numel() * rows.element_size())))
