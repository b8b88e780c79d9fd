"""`load_video`'s sources, rates and time windows, and folders as people fill them."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image

import vlkernels as vlk
from tests.data.video.test_video import STEP, numbers, processed, write
from vlkernels.data.video.loading import read_clip


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("sources") / "a clip, 100%.mp4")


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def test_every_form_of_a_file(path):
    expected, data = vlk.load_video(source=path, frames=5), path.read_bytes()
    with path.open("rb") as file:
        file.seek(7)
        for source in (path.as_uri(), f"file://{path}", data, bytearray(data), memoryview(data), file, Pipe(data)):
            video = vlk.load_video(source, 5)
            assert torch.equal(video.frames, expected.frames)
            assert video.metadata == expected.metadata
        assert file.tell() == 7


def test_every_form_of_frames(tmp_path):
    frames = torch.randint(256, (5, 3, 32, 48), dtype=torch.uint8)
    arrays = frames.permute(0, 2, 3, 1).numpy()
    images, files = [Image.fromarray(array) for array in arrays], [tmp_path / f"{9 - n}.png" for n in range(5)]
    for image, file in zip(images, files, strict=True):
        image.save(file)
    for source in (frames, arrays, list(frames), tuple(arrays), iter(images), files, [f.read_bytes() for f in files]):
        video = vlk.load_video(source, 3, fps=4)
        assert torch.equal(video.frames, frames[::2])
        assert video.timestamps == [0, 0.5, 1]


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        ({"sample_fps": 1}, [0, 12, 24, 37, 49]),
        ({"sample_fps": 5, "frames": 2}, [0, 49]),
        ({"sample_fps": 0.01}, [0]),
        ({"sample_fps": 100, "start": 4.65, "end": 60}, [47, 48, 49]),
        ({"start": 1, "end": 3, "frames": 3}, [10, 20, 30]),
        ({"start": 1, "end": 3, "sample_fps": 2.5}, [10, 15, 20, 25, 30]),
    ],
)
def test_rates_and_windows_keep_the_clips_times(arguments, wanted, path):
    video = vlk.load_video(path, **arguments)
    assert numbers(video) == wanted
    assert video.timestamps == pytest.approx([number / 10 for number in wanted])
    assert processed(video)[1][0] == pytest.approx(np.mean(video.timestamps[:2]), abs=0.051)


def test_a_rate_is_even_in_time_where_the_frame_rate_varies(tmp_path):
    times = [number / 20 for number in range(40)] + [2, 3, 4, 5]
    video = vlk.load_video(write(tmp_path / "a.mkv", len(times), times=times), sample_fps=1.2, frames=6)
    assert video.timestamps == pytest.approx([0, 1, 2, 3, 4, 5])


def test_fps_with_a_file_names_sample_fps(path):
    with pytest.raises(ValueError, match="sample_fps=2"):
        vlk.load_video(path, fps=2)


def test_a_caller_picks_frames_in_any_order_and_their_size(path):
    video = read_clip(path, lambda clip: ([clip.frames - 1, 3, 3], (clip.size[0] // 2, 32)))
    assert torch.equal(video.frames, vlk.load_video(path, max_pixels=2048).frames[[49, 3, 3]])
    assert video.frames.is_contiguous()


def test_bad_sources_and_windows(path):
    for source, arguments, error, message in [
        ("https://localhost/a.mp4", {}, FileNotFoundError, "nothing is downloaded"),
        (b"", {}, ValueError, "0 bytes"),
        (io.StringIO(), {}, TypeError, "'rb'"),
        ([], {}, ValueError, "no frames"),
        (np.zeros((2, 8, 8, 3)), {}, TypeError, "uint8"),
        (np.zeros((8, 8, 3), np.uint8), {}, ValueError, "frames, height, width, 3"),
        (path, {"start": 9}, ValueError, "from 0 to 4.9 s"),
        (path, {"start": 2, "end": 1}, ValueError, "after the start"),
        (path, {"sample_fps": 0}, ValueError, "sample_fps must be a positive"),
    ]:
        with pytest.raises(error, match=message):
            vlk.load_video(source, **arguments)


NAMES = {
    "seconds": lambda n: f"frame_{n / 4}",
    "short seconds": lambda n: f"{n / 8:g}",
    "padded": lambda n: f"t={n / 4:06.2f}s",
    "decimal comma": lambda n: f"{n / 4}".replace(".", ","),
    "negative": lambda n: f"t_{(n - 30) / 4}",
    "hyphens": lambda n: f"clip-v1.5-{n}",
    "two counters": lambda n: f"shot{n // 20}.{n % 20}",
    "time of day": lambda n: f"2024-01-05 9.{n // 12}.{n % 12 * 5}",
}


@pytest.mark.parametrize("style", NAMES)
def test_random_folders_load_in_numeric_order(style, tmp_path):
    rng = random.Random(style)
    wanted = sorted({10, *rng.sample(range(60), 15)})
    for number in wanted:
        suffix = rng.choice(["png", "JPG", "jfif", "gif", "pgm", "tga", "tif", "webp", "bmp"])
        Image.new("L", (8, 8), number * STEP).save(tmp_path / f"{NAMES[style](number)}.{suffix}")
    (tmp_path / "1.png.d").mkdir()
    (tmp_path / "Thumbs.db").write_bytes(bytes(99))
    assert numbers(vlk.load_video(tmp_path)) == wanted


@pytest.mark.parametrize(
    ("name", "pixels", "grey"),
    [
        ("a.png", np.full((8, 8), 100 * 257, np.uint16), 100),
        ("a.pgm", np.full((8, 8), 100 * 257, np.uint16), 100),
        ("a.tif", np.full((8, 8), 100 * 257, np.int32), 100),
        ("a.tif", np.full((8, 8), 100 / 255, np.float32), 100),
        ("a.tif", np.full((8, 8), 100, np.float32), 100),
        ("a.png", np.zeros((8, 8, 4), np.uint8), 255),
    ],
)
def test_deep_and_transparent_images(name, pixels, grey, tmp_path):
    Image.fromarray(pixels).save(tmp_path / name)
    assert vlk.load_video(tmp_path).frames.unique().tolist() == [grey]


def test_an_image_is_read_or_named(tmp_path):
    Image.new("L", (8, 8)).save(tmp_path / "0.5", "PNG")
    Image.fromarray(np.full((8, 8), 200, np.uint16)).save(tmp_path / "1.png")
    with pytest.raises(ValueError, match=r"1\.png has 16 bits"):
        vlk.load_video(tmp_path)
    Image.fromarray(np.full((8, 8), 20_000, np.uint16)).save(tmp_path / "1.png")
    assert len(vlk.load_video(tmp_path).frames) == 2
    Image.fromarray(np.full((8, 8), -3, np.float32)).save(tmp_path / "1.png", "TIFF")
    with pytest.raises(ValueError, match=r"1\.png holds values from -3"):
        vlk.load_video(tmp_path)
    (tmp_path / "1.png").rename(tmp_path / "1.heic").write_bytes(b"no plugin reads this")
    with pytest.raises(ValueError, match=r"1\.heic cannot be read"):
        vlk.load_video(tmp_path)
