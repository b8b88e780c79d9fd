"""What the cache of decoded videos keeps, and when it reads a source again."""

import zipfile

import pytest
import torch

from vlkernels.data.video.video import Video
from vlkernels.data.video_cache import HeldVideos, VideoCache, cache_bytes, version_of

BYTES = 2 * 3 * 32 * 32


def decodes(cache, *sources, settings=""):
    """How many of one generation's sources are read."""
    held = HeldVideos(cache)
    for source in sources:
        held.get_or_read(source, settings, lambda: Video(torch.zeros(2, 3, 32, 32, dtype=torch.uint8), [0, 1], {}))
    return held.decoded_frames // 2


def test_the_least_recently_used_video_makes_room():
    cache = VideoCache(2 * BYTES)
    assert [decodes(cache, source) for source in (b"a", b"b", b"a", b"c", b"a", b"b")] == [1, 1, 0, 1, 0, 1]
    assert cache.bytes == 2 * BYTES
    assert decodes(cache, b"a", settings="other frames") == 1


def test_a_generation_decodes_once_without_a_cache():
    cache = VideoCache(0)
    assert [decodes(cache, b"a", b"b", b"a") for _ in range(2)] == [2, 2]
    assert cache.bytes == 0


def test_pixels_in_memory_may_change_unseen_and_so_are_not_kept():
    frames = torch.zeros(2, 3, 32, 32, dtype=torch.uint8)
    assert decodes(VideoCache(8 * BYTES), frames, frames, [frames[0]], [frames[0]]) == 4


def test_a_change_shows_under_every_name(tmp_path):
    (folder := tmp_path / "day one").mkdir()
    file, archive = folder / "0.png", tmp_path / "clips.zip"
    names = [file, str(file), file.as_uri(), folder, [str(file)], f"{archive}/a.mp4", f"zip://a.mp4::{archive}"]
    versions = []
    for content in ("old", "newer"):
        file.write_text(content)
        with zipfile.ZipFile(archive, "w") as opened:
            opened.writestr("a.mp4", content)
        versions.append([version_of(name) for name in names])
        assert versions[-1] == [version_of(name) for name in names]
    assert all(old != new for old, new in zip(*versions, strict=True))


def test_sizes():
    assert [cache_bytes(size, "cache") for size in ("4GiB", "0", 0, 2048)] == [4 * 2**30, 0, 0, 2048]
    for size in (4, -1, "much", True, None, float("inf")):
        with pytest.raises(ValueError, match="cache must be a number of bytes"):
            cache_bytes(size, "cache")
