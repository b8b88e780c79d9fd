"""180 frames from an hour of video, in CPU time: against other readers, and from other containers."""

import time
from functools import cache, partial

import av
import numpy as np
import pytest
import torch

import vlkernels as vlk
from benchmarks.timing.results import quantiles

FRAMES, RATE, LOOP_SECONDS = 180, 30, 10
# Height, width and x264's options. The cheaper a frame is to reach, the more our own index weighs.
CLIPS = {
    "360p, a keyframe each 8 s": (360, 640, "keyint=250"),
    "360p, a keyframe each 1 s, no B-frames": (360, 640, "keyint=30:bframes=0"),
    "720p, a keyframe each 2 s": (720, 1280, "keyint=60"),
}


def write_loop(path, height, width, options):
    """A panning texture, with sound."""
    rng = np.random.default_rng(0)
    texture = rng.integers(256, size=(height // 8, width // 8, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(str(path), "w") as file:
        video = file.add_stream("libx264", RATE, {"preset": "veryfast", "x264-params": f"{options}:scenecut=0"})
        video.height, video.width = height, width
        sound = file.add_stream("aac", 48_000, layout="mono")
        for number in range(LOOP_SECONDS * RATE):
            file.mux(video.encode(av.VideoFrame.from_ndarray(np.roll(texture, 3 * number, 1), format="rgb24")))
        samples = av.AudioFrame.from_ndarray(np.zeros((1, LOOP_SECONDS * 48_000 - 2048), np.float32), "fltp", "mono")
        samples.sample_rate, samples.pts = 48_000, 0
        file.mux([*video.encode(), *sound.encode(samples), *sound.encode()])


def repeat(loop, path, seconds):
    with av.open(str(path), "w") as file:
        for start in range(0, seconds, LOOP_SECONDS):
            with av.open(str(loop)) as source:
                streams = list(file.streams) or [file.add_stream_from_template(stream) for stream in source.streams]
                for packet in source.demux():
                    if packet.size and (packet.stream.type == "video" or packet.pts >= 0):
                        shift = int(start / packet.time_base)
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = streams[packet.stream.index]
                        file.mux(packet)


@pytest.fixture(scope="module")
def clip(tmp_path_factory, sized):
    folder, made = tmp_path_factory.mktemp("clips"), []

    @cache
    def make(name, suffix):
        loop, path = (folder / f"{list(CLIPS).index(name)}{end}" for end in ("-loop.mp4", f".{suffix}"))
        if not loop.exists():
            write_loop(loop, *CLIPS[name])
        repeat(loop, path, sized(smoke=LOOP_SECONDS, cpu=3600, gpu=3600))
        made.append(path)
        return path

    yield make
    for path in made:
        path.unlink()


def ours(path, count):
    return vlk.load_video(path, count).frames


def seek_loop(path, count):
    """It trusts the header's frame count and rate, and decodes on one thread, which takes the least CPU time."""
    with av.open(str(path)) as file:
        stream = file.streams.video[0]
        stream.thread_count, frames = 1, []
        for number in np.linspace(0, stream.frames - 1, count).round().astype(int).tolist():
            tick = stream.start_time + round(number / stream.average_rate / stream.time_base)
            file.seek(tick, stream=stream)
            frame = next(frame for frame in file.decode(stream) if frame.pts >= tick)
            frames.append(frame.to_ndarray(format="rgb24", threads=1))
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


def compare_cpu_time(case, works, baseline, results, rounds):
    """Each work's CPU time over the baseline's, as the median of rounds in which they take turns."""
    expected, seconds = works[baseline](), {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            start = time.process_time()
            frames = work()
            seconds[name].append(time.process_time() - start)
            assert torch.equal(frames, expected), name
    for name, values in seconds.items():
        speedup = {"baseline": baseline, "speedup": quantiles(np.divide(seconds[baseline], values))}
        row = {"case": case, "name": name, "seconds": quantiles(values), "rounds": rounds, "note": "CPU time"}
        results.add(**row, **(speedup if name != baseline else {}))


@pytest.mark.parametrize("name", CLIPS)
def test_mp4_against_a_seek_loop(name, clip, results, sized):
    arguments = clip(name, "mp4"), sized(smoke=3, cpu=FRAMES, gpu=FRAMES)
    works = {"vlkernels": partial(ours, *arguments), "PyAV seek loop": partial(seek_loop, *arguments)}
    compare_cpu_time(f"load_video, MP4, {name}", works, "PyAV seek loop", results, sized(smoke=1, cpu=3, gpu=3))


@pytest.mark.parametrize("name", CLIPS)
def test_the_same_packets_without_a_frame_index(name, clip, results, sized):
    count = sized(smoke=3, cpu=FRAMES, gpu=FRAMES)
    works = {f"vlkernels, {kind}": partial(ours, clip(name, kind.lower()), count) for kind in ("MP4", "TS", "MKV")}
    compare_cpu_time(f"load_video, {name}", works, "vlkernels, MP4", results, sized(smoke=1, cpu=3, gpu=3))
