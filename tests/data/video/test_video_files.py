"""Files as recorders and editors leave them, drawn at random and held against a plain decode of every frame."""

import gc
import random
import struct
from fractions import Fraction

import av
import numpy as np
import psutil
import pytest
import torch

import vlkernels as vlk
from tests.data.video.test_video import numbers, write
from vlkernels.data.video.loading import read_clip

TEXTURE = np.random.default_rng(0).integers(256, size=(8, 40, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
H264 = ("mp4", "mkv", "ts", "avi", "flv", "h264")
CODECS = [
    ("libx264", {"x264-params": "keyint=20:b-adapt=0:scenecut=0"}, H264),
    ("libx264", {"x264-params": "keyint=20:b-adapt=0:scenecut=0:open-gop=1"}, H264),
    ("libx264", {"x264-params": "keyint=20:bframes=0"}, H264),
    ("libx264", {"x264-params": "keyint=20:intra-refresh=1"}, ("mp4", "ts")),
    ("libx265", {"x265-params": "keyint=20:log-level=none:pools=none"}, ("mp4", "ts", "hevc")),
    ("mpeg4", {"bf": "2"}, ("mp4", "avi")),
    ("mpeg2video", {"bf": "2"}, ("mpg", "ts", "m2v")),
    ("libvpx", {"g": "20"}, ("webm", "ivf")),
]


def pan(path, count, codec="libx264", options=CODECS[0][1], first=0, milliseconds=None):
    """No two frames are alike. `milliseconds` replaces the packets' times."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 25, options)
        stream.height, stream.width, packets = 64, 96, []
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(TEXTURE[:, number : number + 96].copy(), format="rgb24")
            frame.pts = first + number
            packets += stream.encode(frame)
        for place, packet in enumerate(packets + stream.encode()):
            if milliseconds:
                packet.time_base, packet.pts, packet.dts = Fraction(1, 1000), milliseconds[place], milliseconds[place]
            file.mux(packet)
    return path


def assert_as_decoded(path, rng, times=None):
    with av.open(str(path)) as file:
        decoded = [f.to_ndarray(format="rgb24", interpolation="BICUBIC", threads=1) for f in file.decode(video=0)]
    frames, total = torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2), len(decoded)
    times = np.arange(total) / 25 if times is None else np.array(times)
    for count in (1, 2, 5, total):
        wanted = rng.sample(range(total), count)
        video = read_clip(path, lambda clip, wanted=wanted: (wanted, clip.size))
        assert video.metadata["total_num_frames"] == total
        assert torch.equal(video.frames, frames[wanted])
        assert video.timestamps == pytest.approx(times[wanted], abs=1e-3)
    return video


@pytest.mark.parametrize(("codec", "options", "kind"), [(*codec[:2], kind) for codec in CODECS for kind in codec[2]])
def test_random_frames_of_any_container(codec, options, kind, tmp_path):
    rng = random.Random(f"{options}{kind}")
    count = rng.randrange(70, 110)
    video = assert_as_decoded(pan(tmp_path / f"a.{kind}", count, codec, options), rng)
    assert video.metadata["duration"] == pytest.approx(count / 25)


@pytest.mark.parametrize("kind", ["ts", "h264", "avi"])
@pytest.mark.parametrize("options", [codec[1] for codec in CODECS[:3]])
def test_without_a_frame_index_only_the_wanted_parts_are_decoded(kind, options, tmp_path):
    """A stretch that no decoder could take lies between the two frames."""
    path = pan(tmp_path / f"a.{kind}", 200, options=options)
    expected, data = vlk.load_video(path, 2).frames, bytearray(path.read_bytes())
    with av.open(str(path)) as file:
        for packet in list(file.demux())[70:130]:
            tail = bytes(packet)[-12:]
            if not packet.is_keyframe and (place := data.find(tail, packet.pos)) > 0 and packet.size > 24:
                data[place : place + 12] = b"\xff" * 12
    assert data != path.read_bytes()
    with pytest.raises(ValueError, match="damaged"):
        vlk.load_video(bytes(data), 200)
    assert torch.equal(vlk.load_video(bytes(data), 2).frames, expected)


@pytest.mark.parametrize("seed", range(6))
def test_random_times_with_repeats_are_the_files_own(seed, tmp_path):
    rng = random.Random(seed)
    milliseconds = np.cumsum([0, *rng.choices([0, 10, 40, 40, 1000, 30_000], k=59)]).tolist()
    codec, options, _ = CODECS[rng.choice([2, 7])]
    path = pan(tmp_path / "a.mkv", 60, codec, options, milliseconds=milliseconds)
    video = assert_as_decoded(path, rng, np.array(milliseconds) / 1000)
    assert 0 < video.metadata["duration"] - milliseconds[-1] / 1000 <= 1.001


@pytest.mark.parametrize("seed", range(6))
def test_random_joined_transport_streams_follow_on(seed, tmp_path):
    rng = random.Random(seed)
    firsts = rng.choices([0, 0, 5, 90_000, 2_000_000], k=3)
    parts = [
        pan(tmp_path / "a.ts", rng.randrange(25, 50), *CODECS[seed % 3][:2], first).read_bytes() for first in firsts
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    assert_as_decoded(tmp_path / "a.ts", rng)


def test_a_recording_that_starts_between_keyframes(tmp_path):
    data = pan(tmp_path / "a.ts", 100, *CODECS[1][:2]).read_bytes()
    (tmp_path / "a.ts").write_bytes(data[len(data) // 3 // 188 * 188 :])
    assert_as_decoded(tmp_path / "a.ts", random.Random(0))


@pytest.mark.parametrize("factor", [0.5, 1.1, 30])
@pytest.mark.parametrize(
    ("kind", "mark", "offset", "layout"),
    [
        ("avi", b"strh", 40, "<I"),
        ("mkv", b"\x44\x89\x88", 3, ">d"),
        ("flv", b"duration", 9, ">d"),
        ("mp4", b"mvhd", 20, ">I"),
    ],
)
def test_a_header_that_miscounts_is_no_damage_but_a_cut_is(kind, mark, offset, layout, factor, tmp_path):
    path = pan(tmp_path / f"a.{kind}", 60)
    data = bytearray(path.read_bytes())
    (length,) = struct.unpack_from(layout, data, place := data.index(mark) + offset)
    struct.pack_into(layout, data, place, type(length)(length * factor))
    path.write_bytes(data)
    assert_as_decoded(path, random.Random(0))
    for cut in (data[: len(data) * 3 // 4], data[: len(data) * 3 // 4].ljust(len(data), b"\0")) * (factor > 1):
        with pytest.raises(ValueError, match="cut off"):
            vlk.load_video(bytes(cut))


@pytest.mark.parametrize("seed", range(8))
def test_random_colour_tags(seed, tmp_path):
    rng = random.Random(seed)

    def tag(stream):
        codec = stream.codec_context
        codec.colorspace = [0, 3, 8, 9, 10, 11, 12, 14][seed]
        codec.color_trc, codec.color_primaries = rng.choice([3, 9, 10, 16, 18]), rng.choice([3, 9, 10, 22])

    plain = write(tmp_path / "plain.mkv", 8)
    with av.open(str(plain)) as source, av.open(str(tmp_path / "a.mkv"), "w") as file:
        stream = file.add_stream("libx264", 10, {"crf": "8"})
        stream.height, stream.width = 64, 96
        tag(stream)
        for frame in source.decode():
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    shown = numbers(vlk.load_video(tmp_path / "a.mkv"))
    assert shown == list(range(8)) if seed else len(shown) == 8  # the identity matrix makes the planes G, B and R


@pytest.mark.parametrize("seed", range(4))
def test_the_film_among_random_tracks(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "a.mkv"
    counts = rng.sample([1, 1, 30], 3)
    with av.open(str(path), "w") as file:
        streams = [file.add_stream("mpeg4", 25) for _ in counts]
        for stream, count in zip(streams, counts, strict=True):
            stream.height, stream.width = (64, 96) if count > 1 else (32, 32)
            stream.disposition = av.stream.Disposition.default.value if count > 1 and seed % 2 else 0
        for stream, count in zip(streams, counts, strict=True):
            for _ in range(count):
                file.mux(stream.encode(av.VideoFrame(stream.width, stream.height, "yuv420p")))
            file.mux(stream.encode())
    assert vlk.load_video(path).frames.shape == (30, 3, 64, 96)


def test_no_thread_outlives_a_call_even_a_failed_one(tmp_path):
    path = write(tmp_path / "a.ts", 30, (480, 854), codec="mpeg2video")

    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    def fail(frames, size):
        raise KeyboardInterrupt

    vlk.load_video(path, 2)  # PyTorch's own pool starts once, and it survives a fork
    gc.collect()
    gc.disable()
    try:
        before = threads()
        vlk.load_video(path, 4, max_pixels=4096)
        assert threads() <= before
        with pytest.raises(KeyboardInterrupt) as kept:
            read_clip(path, lambda clip: ([0, 29], clip.size), resize=fail)
        assert threads() <= before, kept
    finally:
        gc.enable()


def test_workers_fork_after_a_load(tmp_path):
    path = write(tmp_path / "a.mp4", 10, (480, 854))
    expected = vlk.load_video(path, 4).frames
    loader = torch.utils.data.DataLoader(
        [path] * 8,
        collate_fn=lambda paths: vlk.load_video(paths[0], 4).frames,
        num_workers=2,
        timeout=60,
        multiprocessing_context="fork",
    )
    assert [torch.equal(frames, expected) for frames in loader] == [True] * 8


def test_tags_that_are_not_utf_8(tmp_path):
    path = tmp_path / "camera.mp4"
    write(path, 4, prepare=lambda stream: stream.metadata.update(handler_name="XXXX"))
    expected = vlk.load_video(path).frames
    assert b"XXXX" in path.read_bytes()
    assert torch.equal(vlk.load_video(path.read_bytes().replace(b"XXXX", b"caf\xe9")).frames, expected)
