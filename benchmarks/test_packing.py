"""Frames to patch rows, and masks to tile schedules."""

import tracemalloc

import pytest
import torch

import vlkernels as vlk
from benchmarks.peers import require
from benchmarks.results import DEVICE
from vlkernels.integrations.hf.small_models import small_processor
from vlkernels.layout.mask import spans_of
from vlkernels.layout.schedule import key_schedule, query_schedule
from vlkernels.layout.slices import slices_of


@pytest.mark.parametrize("name", ["stock processor", "vlkernels", "vlkernels on the GPU"])
def test_pack_frames(name, measure, sized):
    frames = torch.randint(256, (sized(smoke=2, cpu=180, gpu=180), 3, 512, 928), dtype=torch.uint8)
    videos = small_processor().video_processor

    def stock():
        return videos(videos=[frames], do_sample_frames=False, do_resize=False)["pixel_values_videos"]

    def prepare():
        if name == "stock processor":
            return stock
        source = frames
        if name.endswith("GPU"):
            require("torch", source := frames.to(DEVICE))
        assert torch.equal(vlk.pack_frames(source).cpu(), stock().bfloat16())
        return lambda: vlk.pack_frames(source)

    measure(f"pack_frames, {len(frames)} frames of 928x512", name, prepare, rounds=5)


@pytest.mark.parametrize("tokens", [50_000, 500_000])
@pytest.mark.parametrize("kind", ["one group", "sequences of 100"])
def test_mask_and_schedules(kind, tokens, measure):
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
    measure(f"mask and schedules, {kind}, {tokens:,} tokens", "vlkernels", lambda: build, peak_bytes=peak)
