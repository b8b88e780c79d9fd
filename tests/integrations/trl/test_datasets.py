"""Public datasets from the command line, bad files, and the media that rewards and the log get."""

import asyncio
import json
import sys
import warnings
from pathlib import Path

import av
import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.utils._python_dispatch import _disable_current_modes

from instruments.hosts.trl_run import join_ranks, save_clip
from tests.integrations.trainers.comparing import assert_small, differences
from tests.integrations.trl.runs import ours
from tests.support.public_rows import SHAPES, write_dataset, write_lines
from tests.support.ranks import run_ranks
from vlkernels.integrations.trl import __main__ as command
from vlkernels.integrations.trl.skipping import without_rows

SKIP = {"skip_bad_media": True}
BAD = ("cut.mp4", "sound.mp4", "gone.mp4")


def run_command(files, data, folder, monkeypatch, *flags):
    """Return the first step's metrics and its table of completions."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")
    monkeypatch.setattr(transformers.Trainer, "end", lambda _: None, raising=False)  # other tests go on in this process
    words = f"--model_name_or_path {files['dense']} --dataset_name {data} --output_dir {folder / 'out'} --use_cpu "
    words += "--reward_funcs vlkernels.integrations.rewards.answer_reward --report_to none --max_steps 1 --bf16 false "
    words += "--num_generations 2 --per_device_train_batch_size 8 --max_completion_length 1 --logging_steps 1 "
    words += "--log_completions --num_completions_to_print 0 --frames 4"
    monkeypatch.setattr(sys, "argv", ["trl", *words.split(), *flags])
    command.main()
    state = json.loads((folder / "out/checkpoint-1/trainer_state.json").read_text())
    return state["log_history"][0], datasets.Dataset.from_parquet(
        str(folder / "out/completions/completions_00001.parquet")
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_a_public_datasets_shape_trains_from_the_command_line(files, shape, tmp_path, monkeypatch):
    metrics, table = run_command(files, write_dataset(shape, tmp_path / "data"), tmp_path, monkeypatch)
    assert metrics["vlkernels/frames"] == 4 * (3 if shape == "video_r1" else 4)
    assert metrics["rewards/answer_reward/mean"] is not None
    assert str(tmp_path / "data/clips/0.mp4") in table["media_files"]


def test_the_flags_name_the_columns_and_the_root(files, tmp_path, monkeypatch):
    rows = [{"ask": "What?", "film": name, "gold": "A"} for name in ("0.mp4", "1.mp4", "2.mp4", "gone.mp4")]
    root = Path(files["rows"][0]["video"]).parent
    flags = f"--prompt_column ask --media_columns film --solution_column gold --media_root {root} --skip_bad_media"
    with pytest.warns(UserWarning, match="gone.mp4"):
        metrics, _ = run_command(files, write_lines(tmp_path / "a.jsonl", rows), tmp_path, monkeypatch, *flags.split())
    assert (metrics["vlkernels/frames"], metrics["vlkernels/skipped_rows"]) == (12, 1)


def test_a_stream_that_has_been_mapped(files, tmp_path):
    save_clip(tmp_path / "a.mp4", 4)
    write_lines(tmp_path / "metadata.jsonl", [{"file_name": "a.mp4", "ask": "What?"}])
    stream = datasets.load_dataset(str(tmp_path), split="train", streaming=True).map(lambda row: {"prompt": row["ask"]})
    (run := ours(files, rows=stream, gradient_accumulation_steps=2)).trainer.train()
    assert run.trainer.state.log_history[0]["vlkernels/frames"] == 4


def test_rewards_and_the_log_get_the_media(files):
    image, clip = Image.new("RGB", (64, 64), "red"), Path(files["rows"][1]["video"]).read_bytes()
    chat = [{"role": "user", "content": [{"type": "video", "video": clip}, {"type": "image"}]}]
    run = ours(files, rows=[{"prompt": chat, "image": image}], gradient_accumulation_steps=2, log_completions=True)
    run.trainer.train()
    assert run.columns["media"][0][0] == clip and run.columns["image"][0].getpixel((0, 0)) == (255, 0, 0)
    logs = run.trainer._logs
    assert [[one.getpixel((0, 0)) for one in row] for row in logs["images"]] == [[(255, 0, 0)]] * 4
    assert logs["prompt"][0][0]["content"][0]["video"] == "<bytes>"


def bad_clips(folder, good):
    (folder / BAD[0]).write_bytes(Path(good).read_bytes()[:600])
    with av.open(str(folder / BAD[1]), "w") as container:
        stream, silence = container.add_stream("aac", rate=8000), np.zeros((1, 8000), np.float32)
        frame = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    return [str(folder / name) for name in BAD]


def test_all_missing_files_are_named_before_the_first_step(files):
    rows = [*files["rows"], *(files["rows"][0] | {"video": name} for name in ("first.mp4", "second.mp4"))]
    with pytest.raises(FileNotFoundError, match=r"(?s)first\.mp4.*second\.mp4"):
        ours(files, rows=rows)


def test_a_broken_file_ends_the_run_and_says_how_to_go_on(files, tmp_path):
    rows = [files["rows"][0] | {"video": path} for path in bad_clips(tmp_path, files["rows"][0]["video"])[:2]]
    with pytest.raises(ValueError, match=r"cut\.mp4.*With skip_bad_media"):
        ours(files, rows=rows).trainer.train()


@pytest.mark.parametrize("kind", ["video", "image"])
def test_a_skipped_row_adds_nothing(files, kind, tmp_path, record_property):
    """With TRL's default loss, the step is that of the good row alone."""
    good = files["rows"][0] | {"image": None}
    bad = good | {"video": None, kind: bad_clips(tmp_path, good["video"])[0]}
    rows = datasets.Dataset.from_list([bad, good]).cast_column("image", datasets.Image())
    case = {"beta": 0.1, "with_lora": True}
    skipping = ours(files, rows=rows, options=SKIP, **case)
    with pytest.warns(UserWarning, match=r"skipping a row: .*cut\.mp4"):
        skipping.trainer.train()
    (alone := ours(files, rows=[good], gradient_accumulation_steps=2, **case)).trainer.train()
    assert skipping.completions == alone.completions
    assert_small(differences(skipping.gradients[0], alone.gradients[0]), record_property)
    assert skipping.logs[0]["reward"] == alone.logs[0]["reward"]
    assert skipping.trainer.state.log_history[0]["vlkernels/skipped_rows"] == 1


def test_an_async_reward_and_its_log_see_no_skipped_row():
    async def reward(prompts, log_extra, **_):
        log_extra("note", prompts)
        return [len(prompt) for prompt in prompts]

    logged = {}
    call = without_rows(reward, [False, True, False])(prompts=["a", "bad", "cc"], log_extra=logged.__setitem__)
    assert asyncio.run(call) == [1, 0, 2] and logged == {"note": ["a", None, "cc"]}


def _skipping(rank, files, rows, output, steps):
    join_ranks(rank, 2)
    warnings.filterwarnings("ignore", "vlkernels")
    # Each group has a row on either rank, so both have to skip it, and some steps have nothing else.
    sizes = {"num_generations": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
    case = {"rows": rows, "options": SKIP | {"freeze_tower": True}, "with_lora": True, "ddp_backend": "gloo", **sizes}
    case |= {"max_steps": steps, "max_completion_length": 2, "activation_checkpointing": False, "optim": "adamw_torch"}
    case |= {"learning_rate": 1e-3, "save_strategy": "steps", "save_steps": steps - 7}
    case["shuffle_dataset"] = True
    whole, resumed = ours(files, **case), ours(files, **case)
    with _disable_current_modes():
        for run, checkpoint in ((whole, None), (resumed, f"{output}/checkpoint-{steps - 7}")):
            run.trainer.args.output_dir = output
            run.trainer.reward_funcs = [lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids]]
            run.trainer.train(checkpoint)
    assert whole.trainer.state.global_step == steps and len(resumed.gradients) == 7
    assert any(one.any() for step in resumed.gradients for one in step.values())
    torch.testing.assert_close(resumed.trainer.model.state_dict(), whole.trainer.model.state_dict(), atol=0, rtol=0)
    return whole.trainer.skipped_media, sum(
        line.get("vlkernels/skipped_rows", 0) for line in whole.trainer.state.log_history
    )


@pytest.mark.slow
def test_a_hundred_steps_on_two_ranks_with_three_bad_clips_and_an_exact_resume(files, tmp_path):
    bad = [files["rows"][0] | {"video": path} for path in bad_clips(tmp_path, files["rows"][0]["video"])]
    rows = [*files["rows"][1:], *bad] * 10
    for named, count in run_ranks(2, _skipping, files, rows, str(tmp_path / "out"), 100):
        assert count == 30 and len(named) == 3 and all(name in str(named) for name in BAD)
