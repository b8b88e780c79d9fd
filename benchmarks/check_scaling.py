"""Time and peak memory of `vlkernels check` as a dataset grows. Run: python -m benchmarks.check_scaling"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np

COUNTS = (1, 1000, 10_000)  # the first shows what starting costs


def write_clip(path: Path) -> None:
    """Two seconds of 64x64."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=4, width=64, height=64)
        for number in range(8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 64, 3), 30 * number, np.uint8))))
        container.mux(stream.encode())


def measure(folder: Path, count: int) -> tuple[float, float, float]:
    """Return the seconds, the CPU seconds and the peak MiB of the command on so many links to one clip."""
    write_clip(folder / "clip.mp4")
    with (folder / "metadata.jsonl").open("w") as metadata:
        for number in range(count):
            os.link(folder / "clip.mp4", folder / f"{number}.mp4")
            print(json.dumps({"file_name": f"{number}.mp4", "prompt": "What happens?"}), file=metadata)
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "vlkernels", "check", folder, "--json"], stdout=subprocess.PIPE
    ) as run:
        assert run.stdout is not None
        report = json.load(run.stdout)
        *_, usage = os.wait4(run.pid, 0)
    assert report["ok"] and report["splits"]["train"]["videos"] == count, report
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as folder:
            seconds, cpu_seconds, mebibytes = measure(Path(folder), count)
        print(f"{count:6,} clips: {seconds:6.1f} s, {cpu_seconds:6.1f} CPU s, {mebibytes:5.0f} MiB at most", flush=True)


if __name__ == "__main__":
    main()
