"""A clip is known by all of its pixels, on the CPU and on a device."""

import numpy as np
import pytest
import torch

from tests.support.attention import DEVICE
from vlkernels.packing import digests
from vlkernels.packing.clips import Clip, ClipSet, Geometry, read_clips

GEOMETRY = Geometry(2, 1536)


def images(pixels):
    return read_clips(pixels, torch.tensor([[1, 4, 4]] * (len(pixels) // 16)), GEOMETRY, "pixels", "grids")


def white_with_a_mark(count, dtype=torch.float32, marks=1):
    """Each image has the same values as every other, in other places."""
    pixels = torch.ones(count, 16 * 1536, dtype=dtype)
    places = np.random.default_rng(0).choice(16 * 1536, (count, marks), replace=False)
    return pixels.scatter_(1, torch.from_numpy(places), 0 if dtype == torch.uint8 else -1).view(-1, 1536).to(DEVICE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_near_identical_screenshots_are_never_compared(dtype, monkeypatch):
    monkeypatch.setattr(digests, "_BLOCK_BYTES", 20_000)
    compared, same_as = [], Clip.same_as
    monkeypatch.setattr(Clip, "same_as", lambda *pair: compared.append(pair) or same_as(*pair))
    clips, pixels = ClipSet(GEOMETRY), white_with_a_mark(200, dtype)
    features = [clips.add(clip) for clip in images(pixels)]
    assert (features, compared) == (list(range(0, 800, 4)), [])
    assert [clips.add(clip) for clip in images(pixels.T.contiguous().T)] == features, "equal, in another layout"
    assert len(compared) == 200


def test_pixels_that_are_given_again_are_not_read_again(monkeypatch):
    clips, pixels = ClipSet(GEOMETRY), white_with_a_mark(2)
    features = [clips.add(clip) for clip in images(pixels)]
    monkeypatch.setattr(digests.Digests, "of", lambda *_: pytest.fail("read again"))
    assert [clips.add(clip) for clip in images(pixels)] == features


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("marks", [1, 2])
def test_a_devices_checksums_see_every_mark(dtype, marks, monkeypatch):
    monkeypatch.setattr(digests, "_BLOCK_BYTES", 500_000)
    pixels = white_with_a_mark(100, dtype, marks).view(100, -1)
    checksums = digests.row_checksums(pixels)
    assert len(checksums.unique()) == 100
    shifted = torch.cat([pixels.ravel()[:1], pixels.ravel()])[1:].view_as(pixels)
    assert torch.equal(digests.row_checksums(shifted.flip(0)), checksums.flip(0))
    assert torch.equal(digests.row_checksums(shifted), checksums)
