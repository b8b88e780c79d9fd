"""Write a few small MP4 clips, and a dataset for ms-swift that asks which way the square in each one moves.

Run: python examples/swift_clips.py build/swift-clips
"""

import argparse
import json
from pathlib import Path

import av
import numpy as np

STEPS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
QUESTION = "<video>Which way does the square move? Answer with one word: left, right, up or down."
HEIGHT, WIDTH, SQUARE = 180, 320, 32
FPS = 2  # the rate at which ms-swift samples, so that it takes every frame


def write_clip(path: Path, direction: str, frames: int, seed: int) -> None:
    random = np.random.default_rng(seed)
    background = np.full((HEIGHT, WIDTH, 3), random.integers(96, size=3), np.uint8)
    colour = random.integers(160, 256, size=3)
    room, step = np.array([HEIGHT, WIDTH]) - SQUARE, np.array(STEPS[direction])
    start = np.where(step == 0, random.uniform(size=2), step < 0)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=FPS, width=WIDTH, height=HEIGHT, options={"preset": "veryfast"})
        for progress in np.linspace(0, 1, frames):
            top, left = ((start + progress * step) * room).astype(int)
            picture = background.copy()
            picture[top : top + SQUARE, left : left + SQUARE] = colour
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="gets the clips and train.jsonl")
    parser.add_argument("--clips", type=int, default=16, help="(default: 16, two generations of the launch script)")
    parser.add_argument("--frames", type=int, default=180, help="in each clip (default: 180)")
    options = parser.parse_args()
    if options.clips < 1 or options.frames < 2:
        parser.error("--clips must be at least 1, and --frames at least 2")

    folder, rows = options.folder.expanduser().resolve(), []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(options.clips):
        path, direction = folder / f"clip{number:03}.mp4", list(STEPS)[number % len(STEPS)]
        write_clip(path, direction, options.frames, seed=number)
        rows.append({"messages": [{"role": "user", "content": QUESTION}], "videos": [str(path)], "solution": direction})
    (folder / "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    print(f"Wrote {len(rows)} clips and {folder / 'train.jsonl'}")


if __name__ == "__main__":
    main()
