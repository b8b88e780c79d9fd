"""`load_video` on files written here, whose frames carry their own number as their brightness."""

import re
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

import vlkernels as vlk
from tests.support.models import new_model, processor

STEP = 4  # brightness per frame


def write(path, count=50, size=(64, 96), rate=10, times=None, codec="libx264", picture=None, prepare=None, **container):
    with av.open(str(path), "w", options=container) as file:
        stream = file.add_stream(codec, rate=rate)
        stream.height, stream.width = size
        stream.options = {"qmin": "1", "qmax": "1"} if codec == "mpeg4" else {}
        if codec == "libx264":
            stream.options = {"crf": "8", "g": "12", "bf": "2", "b_strategy": "0", "sc_threshold": "0"}
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for number in range(count):
            pixels = np.full((*size, 3), number * STEP % 256, np.uint8) if picture is None else picture
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = round(times[number] * 1000) if times else number
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def numbers(video):
    return (video.frames.float().mean((1, 2, 3)) / STEP).round().int().tolist()


def processed(video):
    output = processor()(text=["<|video_pad|>"], return_tensors="pt", **video.processor_inputs())
    labels = re.findall(r"<([\d.]+) seconds>", processor().decode(output["input_ids"][0]))
    return output, [float(label) for label in labels]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("with: spaces é.MOV", "libx264"),
        ("a.mkv", "libx264"),
        ("a.ts", "libx264"),
        ("a.avi", "libx264"),
        ("b.avi", "mpeg4"),
        ("a.h264", "libx264"),
        ("a.webm", "libvpx-vp9"),
    ],
)
@pytest.mark.parametrize("wanted", [[0, 12, 24, 36, 48], [0, 48]])
def test_even_sampling(name, codec, wanted, tmp_path):
    video = vlk.load_video(write(tmp_path / name, 49, rate=30, codec=codec), frames=len(wanted))
    assert (video.frames.shape, video.frames.dtype) == ((len(wanted), 3, 64, 96), torch.uint8)
    assert numbers(video) == video.metadata["frames_indices"] == wanted
    assert video.timestamps == pytest.approx([number / 30 for number in wanted], abs=1e-3)


def test_variable_frame_rate_reaches_the_prompt(tmp_path):
    times = [0, 0.1, 0.3, 0.5, 0.8, 1.0, 6.0, 9.0]
    video = vlk.load_video(write(tmp_path / "a.mp4", 8, times=times), frames=8)
    assert video.timestamps == pytest.approx(times)
    assert processed(video)[1] == pytest.approx([0.05, 0.4, 0.9, 7.5], abs=0.051)


def test_frames_hidden_by_an_edit_list_are_left_out(tmp_path):
    video = vlk.load_video(write(tmp_path / "a.mp4", 20, times=[(number - 5) / 10 for number in range(20)]))
    assert numbers(video) == list(range(5, 20))
    assert video.timestamps[:2] == pytest.approx([0, 0.1])


@pytest.mark.parametrize("count", [1, 2, 7])
def test_short_clips_are_not_padded_and_run_through_the_model(count, tmp_path):
    video = vlk.load_video(write(tmp_path / "a.mp4", count), frames=180)
    assert numbers(video) == list(range(count))
    prompt, labels = processed(video)
    assert len(labels) == (count + 1) // 2
    assert len(video.metadata["frames_indices"]) == count
    assert vlk.completion_logprobs(vlk.patch(new_model()), [prompt], [[torch.tensor([5, 6])]]).lt(0).all()


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (-90, False), (0, True), (90, True)])
def test_rotation_tags(degrees, mirrored, tmp_path):
    picture = np.zeros((64, 128, 3), np.uint8)
    picture[:32, :32] = 255
    path = write(
        tmp_path / "a.mp4",
        2,
        (64, 128),
        picture=picture,
        prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored),
    )
    upright = np.rot90(picture, degrees // 90)[:, :: -1 if mirrored else 1, 0]
    assert np.array_equal(vlk.load_video(path).frames[0, 0] > 128, upright > 128)
    assert vlk.load_video(path, max_pixels=2048).frames.shape[2:] == tuple(side // 2 for side in upright.shape)


def test_max_pixels_is_per_frame_and_the_processor_keeps_it(tmp_path):
    path = write(tmp_path / "a.mp4", 60, (720, 1280), codec="mpeg4")
    tracemalloc.start()
    video = vlk.load_video(path, frames=56, max_pixels=501_760)
    assert tracemalloc.get_traced_memory()[1] < 4 * 720 * 1280 * 3, "decoded frames are not kept"
    tracemalloc.stop()
    assert video.frames.shape == (56, 3, 512, 928)
    assert processed(video)[0]["video_grid_thw"].tolist() == [[28, 32, 58]]


def test_small_frames_are_not_enlarged_and_thin_ones_still_fit(tmp_path):
    path = write(tmp_path / "a.mp4", 2, (18, 600))
    assert vlk.load_video(path, max_pixels=10**6).frames.shape[2:] == (18, 600)
    assert vlk.load_video(path, max_pixels=4096).frames.shape[2:] == (32, 128)


def test_folder_in_natural_order(tmp_path):
    for number in range(12):
        mode, suffix = [("RGB", "png"), ("L", "JPG"), ("RGBA", "png")][number % 3]
        Image.new("RGB", (96, 64), (number * STEP,) * 3).convert(mode).save(tmp_path / f"Frame_{number}.{suffix}")
    (tmp_path / "notes.txt").write_text("not a frame")
    (tmp_path / "._Frame_1.png").write_bytes(b"left by macOS")
    video = vlk.load_video(tmp_path, fps=4, max_pixels=2048)
    assert numbers(video) == list(range(12))
    assert video.timestamps[-1] == 11 / 4
    assert video.frames.shape[2:] == (32, 32)


def test_folder_errors_name_the_file(tmp_path):
    with pytest.raises(ValueError, match="no images"):
        vlk.load_video(tmp_path)
    Image.new("RGB", (96, 64)).save(tmp_path / "1.png")
    Image.new("RGB", (64, 64)).save(tmp_path / "2.png")
    with pytest.raises(ValueError, match=r"2\.png is 64x64"):
        vlk.load_video(tmp_path)
    (tmp_path / "2.png").write_bytes((tmp_path / "1.png").read_bytes()[:50])
    with pytest.raises(ValueError, match=r"2\.png cannot be read"):
        vlk.load_video(tmp_path)


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})]
)
@pytest.mark.parametrize("cut", ["empty", "within a packet", "between packets"])
def test_cut_off_file_is_named(name, options, cut, tmp_path):
    path = write(tmp_path / name, **options)
    with av.open(str(path)) as file:
        middle = [packet.pos for packet in file.demux()][30]
    path.write_bytes(path.read_bytes()[: {"empty": 0, "within a packet": middle + 9, "between packets": middle}[cut]])
    with pytest.raises(ValueError, match=f"{name} is cut off"):
        vlk.load_video(path, frames=4)


def test_sound_longer_than_the_picture_is_no_damage(tmp_path):
    def add_sound(stream):
        sound = stream.container.add_stream("pcm_s16le", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 40_000), np.int16), format="s16", layout="mono")
        frame.sample_rate, frame.pts = 8000, 0
        stream.container.mux(sound.encode(frame))

    assert len(vlk.load_video(write(tmp_path / "a.mkv", 10, prepare=add_sound)).frames) == 10


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, FileNotFoundError, "missing.mp4"),
        ({"source": __file__}, ValueError, "test_video.py"),
        ({"source": 5}, TypeError, "int"),
        ({"frames": 0}, ValueError, "at least 1"),
        ({"frames": 10**9}, ValueError, "limit of 100,000"),
        ({"frames": 1.5}, TypeError, "integer"),
        ({"max_pixels": 100}, ValueError, "at least 1024"),
        ({"fps": 0}, ValueError, "positive"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        vlk.load_video(**{"source": "missing.mp4"} | arguments)
