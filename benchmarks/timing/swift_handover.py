"""CPU time and host memory to decode a generation's videos and hand vLLM its requests, under ms-swift.

Run: .venv-hosts/swift/bin/python -m benchmarks.timing.swift_handover [--frames 180] [--no-stock]
"""

import os

os.environ.update(LOG_LEVEL="ERROR", VLLM_LOGGING_LEVEL="ERROR", FORCE_QWENVL_VIDEO_READER="decord")

import argparse
import gc
import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Event, Thread

import instruments.hosts.megatron_environment

# isort: split
import instruments.hosts.engine_environment  # noqa: F401

# isort: split
import av
import numpy as np
import psutil
import torch
import torch.distributed as dist
from swift.infer_engine import RequestConfig
from swift.megatron.pipelines.train.rlhf import MegatronRLHF

from benchmarks.trace.tables import header, row
from instruments.hosts import vllm_stand_ins
from instruments.hosts.swift_run import FLAGS, enter_rank, save_model, words_of
from vlkernels.cli.plugins import plugin_path

VIDEOS, GROUP, HEIGHT, WIDTH = 4, 16, 512, 928  # what VIDEO_MAX_TOKEN_NUM=490 makes of 720p
BOUND_SECONDS, BOUND_MEMORY = 10, 1.1


def write_videos(folder: Path, frames: int) -> list[dict]:
    """720p, with every frame sampled."""
    rows = []
    for number in range(VIDEOS):
        scene = np.random.default_rng(number).integers(256, size=(68, 80, 1), dtype=np.uint8).repeat(16, 2)
        scene = scene.reshape(68, 1280).repeat(16, 0)[:1080]  # the three planes of YUV 4:2:0
        with av.open(str(path := folder / f"{number}.mp4"), "w") as container:
            stream = container.add_stream("libx264", rate=2, width=1280, height=720, options={"preset": "ultrafast"})
            for step in range(frames):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, 4 * step, 1), format="yuv420p")))
            container.mux(stream.encode())
        rows.append({"messages": [{"role": "user", "content": "<video>What happens?"}], "videos": [str(path)]})
    return rows


class Growth(Thread):
    """The most that the resident memory has grown since the start, without the pages of libraries' code."""

    def __init__(self) -> None:
        super().__init__()
        self.process, self.done, self.most = psutil.Process(), Event(), 0
        self.own_seconds = 0.0
        self.before = self.resident()
        self.start()

    def resident(self) -> int:
        memory = self.process.memory_info()
        return memory.rss - memory.shared

    def run(self) -> None:
        while not self.done.wait(0.02):
            self.most = max(self.most, self.resident() - self.before)
            self.own_seconds = time.thread_time()

    def clock(self) -> float:
        """The process's CPU time, without what this watching takes."""
        return time.process_time() - self.own_seconds

    def stop(self) -> int:
        self.done.set()
        self.join()
        return self.most


def build_trainer(folder: Path, frames: int, plugin: bool) -> object:
    os.environ.update(FPS_MAX_FRAMES=str(frames), VIDEO_MAX_TOKEN_NUM="490")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    enter_rank(folder / "model")
    vllm_stand_ins.install()
    size = {"shortest_edge": 4096, "longest_edge": frames * 490 * 1024}
    engine = vllm_stand_ins.ENGINE_OPTIONS | {"mm_processor_kwargs": {"videos_kwargs": {"size": size}}}
    engine |= {"skip_mm_profiling": True, "kv_cache_memory_bytes": 256 << 20}
    flags = FLAGS | {"model": folder / "model", "model_type": "qwen3_vl", "dataset": "unused", "output_dir": folder}
    flags |= {"tuner_type": "lora", "max_length": 49152, "vllm_max_model_len": 49152, "vllm_enforce_eager": True}
    flags |= {"external_plugins": plugin_path("swift")} if plugin else {}
    return MegatronRLHF([*words_of(flags), "--vllm_engine_kwargs", json.dumps(engine)]).prepare_trainer()


def measure(folder: Path, rows: list[dict], frames: int, plugin: bool) -> tuple[float, float, float, float]:
    """CPU seconds to decode and to hand over, and the peak memory of each over the frames' bytes."""
    trainer, size = build_trainer(folder, frames, plugin), VIDEOS * frames * 3 * HEIGHT * WIDTH
    engine, requests = trainer.engine, [request for request in rows for _ in range(GROUP)]
    gc.collect()
    figures, growth = {}, Growth()
    start = growth.clock()
    if plugin:
        from vlkernels.integrations.swift.samples import Media
        from vlkernels.integrations.swift.template import decode_side_by_side
        from vlkernels.integrations.swift.videos import keeping_videos

        with keeping_videos():
            media = Media(trainer.template, torch.bfloat16)
            decode_side_by_side(media.template, rows)
            figures["decode"] = growth.clock() - start
            figures["samples"] = [media.read(media.template.encode(request)) for request in requests]
            held, start = growth.most, growth.clock()
            encoded, _ = engine._batch_encode(requests, strict=True)
    else:  # Stock decodes for each request, and 64 videos in fp32 would not fit. It gets each video once.
        distinct = [engine.template.encode(request, return_template_inputs=True) for request in rows]
        figures["decode"], held, start = growth.clock() - start, growth.most, growth.clock()
        encoded = [inputs for inputs in distinct for _ in range(GROUP)]
    assert encoded[0]["videos"][0][0].shape == (frames, 3, HEIGHT, WIDTH)
    sampling = engine._prepare_generation_config(RequestConfig(max_tokens=1))
    for number, inputs in enumerate(encoded):
        engine._add_request(inputs, sampling, str(number))
    assert engine.engine.get_num_unfinished_requests() == VIDEOS * GROUP
    return figures["decode"], growth.clock() - start, held / size, growth.stop() / size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=180)
    parser.add_argument("--no-stock", action="store_true")
    options, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as name:
        save_model(Path(name) / "model", max_position_embeddings=49152)
        rows = write_videos(Path(name), options.frames)
        for plugin in (True,) if options.no_stock else (True, False):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                results[plugin] = pool.submit(measure, Path(name), rows, options.frames, plugin).result()
    header("", "Decode (CPU s)", "Hand over (CPU s)", "Peak memory / frames", "With vLLM's processor")
    for plugin, figures in results.items():
        row("With the plugin" if plugin else "Stock", *(f"{figure:.2f}" for figure in figures))
    if results[True][1] > BOUND_SECONDS or results[True][2] > BOUND_MEMORY:
        sys.exit(f"the plugin is over {BOUND_SECONDS} s, or {BOUND_MEMORY} times the frames")


if __name__ == "__main__":
    main()
