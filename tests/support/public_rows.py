"""A few rows in the shape of each public dataset or trainer's format, over tiny clips. The texts are made up."""

import json

import av
import numpy as np
from PIL import Image

SHAPES = ("video_r1", "longvideo_reason", "llava_video", "verl", "ms_swift")
OPTIONS = ["A. It brightens.", "B. It darkens."]
QUESTION = "What happens?"


def write_clip(path, frames=8, rate=4, size=(64, 64)):
    """Frames of (height, width) that get brighter."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=rate, options={"preset": "ultrafast", "threads": "1"})
        stream.height, stream.width = size
        for number in range(frames):
            pixels = np.full((*size, 3), 255 * number // frames, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def rows_of(shape, count=4):
    """Row `n` shows clips/n.mp4, but for Video-R1's last, which shows an image. Each answer is A."""
    whole = "\n".join([QUESTION, *OPTIONS])
    for number in range(count):
        clip = f"clips/{number}.mp4"
        if shape == "video_r1":
            kind, path = ("image", "still.png") if number == count - 1 else ("video", clip)
            row = {"problem_id": number, "problem": QUESTION, "data_type": kind, "problem_type": "multiple choice"}
            yield row | {
                "options": OPTIONS,
                "solution": "<answer>A</answer>",
                "path": f"./{path}",
                "data_source": "clips",
            }
        elif shape == "longvideo_reason":
            row = {"problem_id": number, "problem": whole, "data_type": "video", "problem_type": "goal"}
            yield row | {"reasoning": "It ends white.", "videos": clip, "answer": "<answer>A</answer>"}
        elif shape == "llava_video":
            turns = [{"from": "human", "value": f"<image>\n{whole}"}, {"from": "gpt", "value": OPTIONS[0]}]
            yield {"id": str(number), "conversations": turns, "data_source": "0_30_s", "video": clip}
        elif shape == "verl":
            row = {"data_source": "clips", "prompt": [{"role": "user", "content": f"<video>{whole}"}]}
            row |= {"videos": [{"type": "video", "video": clip, "fps": 2}], "extra_info": {"index": number}}
            yield row | {"reward_model": {"style": "rule", "ground_truth": "A"}}
        else:
            yield {"messages": [{"role": "user", "content": f"<video>{whole}"}], "videos": [clip], "solution": "A"}


def write_dataset(shape, folder):
    """Write the data file in the type that its source uses, with its media beside it. verl's needs pyarrow."""
    rows = list(rows_of(shape))
    for number in range(len(rows)):
        write_clip(folder / f"clips/{number}.mp4", 8 + 4 * number)
    Image.new("RGB", (64, 64), "white").save(folder / "still.png")
    if shape == "verl":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "train.parquet")
        return folder / "train.parquet"
    if shape in ("video_r1", "llava_video"):
        (folder / "rows.json").write_text(json.dumps(rows, indent=2))
        return folder / "rows.json"
    return write_lines(folder / "train.jsonl", rows)
