"""The plugin's videos against qwen-vl-utils' own, and what is shared."""

import base64
import threading
import weakref
from pathlib import Path

import av
import numpy as np
import pytest
import qwen_vl_utils
import torch
from qwen_vl_utils import vision_process

from vlkernels.integrations.swift import videos
from vlkernels.integrations.swift.videos import DecodedVideo, keeping_videos

PATCH = 16


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Noise, so that a neighbouring frame or another filter shows. It is RGB, which decoders cannot convert unalike."""
    path = tmp_path_factory.mktemp("clip") / "my clip.mp4"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", rate=10, width=200, height=120, pix_fmt="rgb24")
        for picture in np.random.default_rng(0).integers(256, size=(47, 120, 200, 3), dtype=np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    return str(path)


@pytest.mark.parametrize(
    ("keys", "variables"),
    [
        ({}, {}),
        ({}, {"FPS": 7, "FPS_MAX_FRAMES": 12, "VIDEO_MIN_TOKEN_NUM": 1, "VIDEO_MAX_TOKEN_NUM": 9}),
        ({}, {"MODEL_SEQ_LEN": 50, "VIDEO_MIN_TOKEN_NUM": 1}),
        ({"video_start": 1.25, "video_end": 3.9, "fps": 3, "min_pixels": 1024}, {}),
        ({"nframes": 5, "max_pixels": 9000, "min_pixels": 1024}, {}),
        ({"total_pixels": 30000, "min_pixels": 1024, "max_pixels": 10**6}, {}),
        ({"resized_height": 70, "resized_width": 130}, {}),
    ],
)
def test_frames_are_those_of_qwen_vl_utils(clip, monkeypatch, keys, variables):
    for name, value in (variables | {"get_video_reader_backend": lambda: "decord"}).items():
        monkeypatch.setattr(vision_process, name, value)
    frames, metadata = qwen_vl_utils.fetch_video({"video": clip, **keys}, PATCH, return_video_metadata=True)
    ours = DecodedVideo.of({"video": clip, **keys}, PATCH)
    assert ours.frames.dtype == torch.uint8 and ours.frames.is_contiguous() and torch.equal(ours.frames, frames)
    assert ours.metadata | {"video_backend": "decord"} == metadata


def test_every_form_of_source_gives_the_same_frames(clip):
    encoded, keys = base64.b64encode(Path(clip).read_bytes()).decode(), {"min_pixels": 1024}
    forms = [clip, f" {clip}\n", f"file://{clip}", encoded, f"data:video/mp4;base64,{encoded}"]
    assert len({DecodedVideo.of({"video": form, **keys}, PATCH).digest for form in forms}) == 1
    assert (
        DecodedVideo.of({"video": clip, "fps": 3, **keys}, PATCH).digest
        != DecodedVideo.of({"video": clip, "fps": 3, "video_start": 0.1, **keys}, PATCH).digest
    )
    with pytest.raises(FileNotFoundError, match=r"no video file .* at clips/gone\.mp4"):
        DecodedVideo.of({"video": "clips/gone.mp4"}, PATCH)


def test_videos_are_decoded_side_by_side_once_and_then_freed(clip, monkeypatch):
    from vlkernels.integrations.swift.template import decode_side_by_side

    class Template:
        def encode(self, row):
            return DecodedVideo.of({"video": row["videos"][0], **row["chat_template_kwargs"]}, PATCH)

    together, read, calls = threading.Barrier(3, timeout=20), videos.read_clip, []

    def read_together(*args, **kwargs):
        calls.append(together.wait())
        return read(*args, **kwargs)

    monkeypatch.setattr(videos, "read_clip", read_together)
    monkeypatch.setattr("vlkernels.integrations.swift.template._DECODERS", 3)  # as with three cores
    monkeypatch.setattr("vlkernels.integrations.swift.template._TEMPLATES", (Template,))
    rows = [{"videos": [clip], "chat_template_kwargs": {"nframes": count}} for count in (2, 4, 6) for _ in range(16)]
    with keeping_videos():
        decode_side_by_side(Template(), rows)
        frames = [weakref.ref(Template().encode(row).frames) for row in rows[::16]]
        assert [len(kept()) for kept in frames] == [2, 4, 6]
    assert len(calls) == 3 and all(kept() is None for kept in frames)
