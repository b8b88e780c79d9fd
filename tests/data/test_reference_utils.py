"""A part's keys against qwen-vl-utils, whose keys they are: the same frames, at the same size."""

import numpy as np
import pytest
from PIL import Image

import vlkernels as vlk
from tests.support.models import processor
from tests.support.public_rows import write_clip

utils = pytest.importorskip("qwen_vl_utils.vision_process")
pytest.importorskip("decord")

SMALL = {"min_pixels": 4096}


@pytest.fixture(autouse=True)
def with_decord(monkeypatch):
    monkeypatch.setattr(utils, "get_video_reader_backend", lambda: "decord")


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    shapes = {"short": (53, 10, (180, 320)), "long": (720, 2, (64, 96)), "large": (4, 2, (1080, 1920))}
    return {name: str(write_clip(folder / f"{name}.mp4", *shape)) for name, shape in shapes.items()}


def prompt_of(part):
    return vlk.chat_prompt(processor(), [{"role": "user", "content": [part]}])


def assert_same_video(part):
    frames, metadata = utils.fetch_video(dict(part), 16, return_video_metadata=True)
    ours = prompt_of(part)["pixel_values_videos"]
    assert ours.shape == frames.shape
    assert ours.metadata[0]["frames_indices"] == list(metadata["frames_indices"])
    assert ours.metadata[0]["fps"] == metadata["fps"]
    assert np.abs(ours.numpy() - frames.numpy()).max() <= 3  # the two decoders' colour conversions


@pytest.mark.parametrize(
    ("clip", "keys"),
    [
        ("short", SMALL),
        ("short", SMALL | {"fps": 1}),
        ("short", SMALL | {"fps": 2.9, "max_frames": 9}),
        ("short", SMALL | {"fps": 0.1, "min_frames": 5}),
        ("short", SMALL | {"fps": 60}),
        ("short", SMALL | {"nframes": 5}),
        ("short", SMALL | {"nframes": 7.0}),
        ("short", SMALL | {"nframes": 53 / 10}),
        ("short", SMALL | {"fps": 5, "video_start": 1, "video_end": 2.9}),
        ("short", SMALL | {"fps": 3, "video_start": -0.5, "video_end": 99}),
        ("short", SMALL | {"fps": 1, "max_pixels": 20_000.5}),
        ("short", {"fps": 1, "min_pixels": 200_000}),
        ("short", {"fps": 1, "total_pixels": 1_000_000 / 3}),
        ("short", {"fps": 1, "resized_height": 100, "resized_width": 210.0}),
        ("long", {"fps": 2, "total_pixels": 20480 * 1024, "min_pixels": 64 * 1024}),
        ("large", {"fps": 2, "total_pixels": 20480 * 1024, "min_pixels": 64 * 1024}),
        ("large", {"fps": 2, "max_pixels": 360 * 420}),
    ],
    ids=str,
)
def test_a_file(clip, keys, clips):
    assert_same_video({"type": "video", "video": clips[clip], **keys})


@pytest.mark.parametrize("keys", [{}, {"sample_fps": 0.5}, {"sample_fps": 1, "raw_fps": 25}], ids=str)
def test_frames_of_two_sizes(keys):
    frames = [Image.new("RGB", size, (50 * n,) * 3) for n, size in enumerate([(448, 320), (640, 480)] * 2)]
    assert_same_video({"type": "video", "video": frames, "resized_height": 256, "resized_width": 256, **keys})


@pytest.mark.parametrize(
    "keys",
    [{}, {"max_pixels": 1e5 / 3}, {"min_pixels": 500_000}, {"resized_height": 70, "resized_width": 333}],
    ids=str,
)
def test_an_image(keys):
    part = {"type": "image", "image": Image.new("RGB", (500, 300)), **keys}
    assert prompt_of(part)["pixel_values"].shape[2:] == utils.fetch_image(part, 16).size[::-1]
