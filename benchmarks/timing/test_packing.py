"""Frames to patch rows, and masks to tile schedules."""

import tracemalloc
from functools import partial

import pytest
import torch

import vlkernels as vlk
from benchmarks.timing.peers import Unavailable
from vlkernels.layout.mask import spans_of
from vlkernels.models.small import small_processor
from vlkernels.ops.attention.schedule import key_schedule, query_schedule
from vlkernels.ops.attention.slices import slices_of


def test_pack_frames(compare, sized):
    frames = torch.randint(256, (sized(smoke=2, cpu=180, gpu=180), 3, 512, 928), dtype=torch.uint8)
    videos = small_processor().video_processor

    def stock():
        return videos(videos=[frames], do_sample_frames=False, do_resize=False)["pixel_values_videos"]

    def ours(device):
        if device == "cuda" and not torch.cuda.is_available():
            raise Unavailable("needs a GPU")
        source = frames.to(device)
        assert torch.equal(vlk.pack_frames(source).cpu(), stock().bfloat16())
        return lambda: vlk.pack_frames(source)

    entries = {
        "vlkernels": partial(ours, "cpu"),
        "vlkernels on the GPU": partial(ours, "cuda"),
        "stock processor": lambda: stock,
    }
    compare(f"pack_frames, {len(frames)} frames of 928x512", entries, "stock processor", rounds=7)


@pytest.mark.parametrize("tokens", [50_000, 500_000])
@pytest.mark.parametrize("kind", ["one group", "sequences of 100"])
def test_mask_and_schedules(kind, tokens, compare):
    def build():
        if kind == "one group":
            mask = vlk.Mask.shared_prefix([(tokens - 16 * 124, [124] * 16)])
        else:
            mask = vlk.Mask.causal([100] * (tokens // 100))
        spans = spans_of(mask)
        return query_schedule(spans, tokens, 128), key_schedule(spans, 128), slices_of(spans, tokens)

    tracemalloc.start()
    build()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    compare(f"mask and schedules, {kind}, {tokens:,} tokens", {"vlkernels": lambda: build}, peak_bytes=peak)
