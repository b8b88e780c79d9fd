"""`vlkernels check` on datasets with good files and bad ones."""

import json

import av
import numpy as np
import pytest

from tests.support.processors import PROCESSORS
from tests.support.public_rows import write_clip, write_dataset, write_lines
from vlkernels.cli.main import main


def check(capsys, *arguments):
    status = main(["check", *map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out)["splits"]["train"]


def spread(least, median, most):
    return {"least": least, "median": median, "most": most}


def test_the_summary_follows_the_frame_options(tmp_path, capsys):
    file = write_dataset("video_r1", tmp_path)
    status, found = check(capsys, file)
    assert (status, found["rows"], found["videos"], found["images"]) == (0, 4, 3, 1)
    assert (found["frames"], found["video_tokens"]) == (spread(4, 6, 8), spread(8, 12, 16))
    assert found["image_tokens"] == spread(4, 4, 4)
    _, found = check(capsys, file, "--frames", 2, "--max_pixels", 1024)
    assert (found["frames"], found["video_tokens"]) == (spread(2, 2, 2), spread(1, 1, 1))


def test_another_models_processor_counts_the_tokens(tmp_path, capsys):
    PROCESSORS["qwen2_5_vl"]().save_pretrained(tmp_path / "model")
    write_clip(tmp_path / "a.mp4", size=(56, 84))
    file = write_lines(tmp_path / "a.jsonl", [{"ask": "Why?", "film": "a.mp4"}])
    _, found = check(capsys, file, "--model", tmp_path / "model", "--prompt-column", "ask", "--media-columns", "film")
    assert (found["frames"], found["video_tokens"]) == (spread(8, 8, 8), spread(24, 24, 24))


def write_sound(path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", rate=8000, layout="mono")
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        samples.sample_rate = 8000
        container.mux([*stream.encode(samples), *stream.encode()])


def test_each_bad_file_and_row_is_listed_once(tmp_path, capsys):
    (tmp_path / "cut.mp4").write_bytes(write_clip(tmp_path / "good.mp4").read_bytes()[:600])
    write_sound(tmp_path / "sound.mp4")
    rows = [f"{name}.mp4,Why?" for name in ("good", "cut", "sound", "gone", "good", "good", "cut")]
    (tmp_path / "metadata.csv").write_text("\n".join(["file_name,prompt", *rows, "good.mp4,"]))
    status, found = check(capsys, tmp_path, "--workers", 1)
    assert (status, found["videos"], found["questions"]) == (1, 1, spread(1, 1, 3))
    wanted = ("cut.mp4 is cut off", "sound.mp4 has no video stream", "gone.mp4; check the path")
    for line, (fault, cause) in enumerate(zip(found["bad_files"], wanted, strict=True), start=3):
        assert f"metadata.csv, line {line}: " in fault and cause in fault
    (row,) = found["bad_rows"]
    assert "line 9" in row and "prompt is empty" in row

    assert main(["check", str(tmp_path)]) == 1
    shown = capsys.readouterr().out
    assert "train: 8 rows, 1 video, 0 images, 1 bad row, 3 bad files" in shown
    assert all(fault in shown for fault in (row, *found["bad_files"])) and "Questions about a video" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["gone.jsonl"], "no data file at"), (["a.jsonl", "--split", "test"], "give one of train")],
)
def test_a_dataset_that_cannot_be_found(arguments, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(write_lines(tmp_path / "a.jsonl", [{"prompt": "Why?"}]).parent)
    assert main(["check", *arguments]) == 1
    assert message in capsys.readouterr().err
