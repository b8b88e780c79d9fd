"""Videos are decoded ahead, once, and off the training thread, while the rows come as they do under TRL."""

import multiprocessing
import shutil
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import datasets
import pytest
import torch
import transformers
import trl
from PIL import Image

import vlkernels as vlk
from instruments.hosts.trl_run import join_ranks, save_clip
from tests.integrations.trl.runs import count_work, ours
from tests.support.ranks import run_ranks
from vlkernels.data.video import container
from vlkernels.data.video.sources import File
from vlkernels.training.prompt_loader import PromptLoader

# One prompt in each generation, and one generation in each step.
ONE = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_completion_length": 2}
ONE |= {"activation_checkpointing": False}


@contextmanager
def decodes():
    """Record the name of each file that is decoded, with the thread."""
    seen, read = [], container.read_container

    def recording(file, *arguments):
        seen.append((Path(file.name).name, threading.current_thread()))
        return read(file, *arguments)

    with patch.object(container, "read_container", recording):
        yield seen


def metric(run, name):
    return [line[f"vlkernels/{name}"] for line in run.trainer.state.log_history if f"vlkernels/{name}" in line]


def with_videos(files, count=3):
    return [row | {"number": number} for number, row in enumerate(files["rows"]) if row["video"]][:count]


def numbers_seen(run):
    """Record the rows of each generation."""
    seen, (reward,) = [], run.trainer.reward_funcs
    run.trainer.reward_funcs = [lambda number, **columns: seen.append(number) or reward(**columns)]
    return seen


@pytest.mark.parametrize(
    "case",
    [
        {"max_steps": 5},
        {"max_steps": 5, "num_iterations": 2},
        {"max_steps": 3, "gradient_accumulation_steps": 3, "steps_per_generation": 2},
        {"max_steps": 3, "is_stream": True},
    ],
    ids=str,
)
def test_every_later_generation_is_begun_ahead_and_no_more(files, case):
    """Also across epochs, whose order is shuffled anew. Nothing is cached, so each generation has to decode."""
    rows, case = datasets.Dataset.from_list(with_videos(files, 2 + ("is_stream" in case))), dict(case)
    rows = rows.to_iterable_dataset() if case.pop("is_stream", False) else rows
    run = ours(files, rows=rows, shuffle_dataset=True, options={"video_cache": 0}, **ONE | case)
    late, get = [], PromptLoader.get

    def noting(loader, requests):
        late.append(any(request.key not in loader._jobs for request in requests))
        return get(loader, requests)

    with decodes() as seen, patch.object(PromptLoader, "get", noting):
        run.trainer.train()
    assert len(late) >= 3 and late == [True] + [False] * (len(late) - 1)
    assert len(seen) == len(late)
    assert threading.main_thread() not in {thread for _, thread in seen}


def test_no_file_is_opened_on_the_training_thread(files, tmp_path):
    """Neither a clip, a folder of frames nor an image, for the model, the rewards or the log."""
    (tmp_path / "frames").mkdir()
    for name in ("frames/0.png", "frames/1.png", "still.png"):
        Image.new("RGB", (64, 64)).save(tmp_path / name)
    save_clip(tmp_path / "clip.mp4", 4)
    pairs = [(str(tmp_path / video), None) for video in ("clip.mp4", "frames")] + [(None, str(tmp_path / "still.png"))]
    rows = datasets.Dataset.from_list([{"prompt": "What?", "video": video, "image": image} for video, image in pairs])
    run = ours(files, rows=rows.cast_column("image", datasets.Image()), max_steps=3, log_completions=True, **ONE)
    opened, reading = [], File.reading

    def recording(file):
        opened.append((Path(file.name).name, threading.current_thread()))
        return reading(file)

    with patch.object(File, "reading", recording), decodes() as seen:
        run.trainer.train()
    opened += seen
    assert {name for name, _ in opened} == {"clip.mp4", "0.png", "1.png", "still.png"}
    assert threading.main_thread() not in {thread for _, thread in opened}
    assert run.columns["image"][0].size == (64, 64)


def test_the_rows_are_trls_and_its_checkpoint_resumes_on_them(files):
    """Three rows of text in each epoch, and a checkpoint within the first, written by the stock trainer."""
    rows = [{"prompt": f"Is {number} a prime?", "number": number} for number in range(3)]
    case = {"model": "text", "rows": rows, "shuffle_dataset": True, "max_steps": 7, **ONE}
    stock = ours(files, **case, save_strategy="steps", save_steps=1, kind=trl.GRPOTrainer)
    whole, resumed = ours(files, **case), ours(files, **case)
    wanted, from_start, from_checkpoint = map(numbers_seen, (stock, whole, resumed))
    stock.trainer.train()
    whole.trainer.train()
    resumed.trainer.train(f"{stock.trainer.args.output_dir}/checkpoint-1")
    assert wanted[:3] != wanted[3:6]
    assert from_start == wanted and from_checkpoint == wanted[1:]


def test_accelerate_is_told_of_the_last_batch_in_its_turn(files):
    class Watching(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(run.trainer.accelerator.gradient_state.end_of_dataloader)

    run, ends = (
        ours(
            files, rows=with_videos(files), **ONE | {"gradient_accumulation_steps": 1}, max_steps=3, num_generations=2
        ),
        [],
    )
    run.trainer.add_callback(Watching)
    run.trainer.train()
    assert ends == [False, False, True]


def test_a_video_that_returns_is_neither_decoded_nor_encoded_again(files):
    """With another question, and in another epoch."""
    first, second = with_videos(files, 2)
    rows = [first, second, first | {"prompt": [{"role": "user", "content": "Why?"}]}]
    count_work(run := ours(files, rows=rows, options={"freeze_tower": True}, max_steps=5, **ONE))
    with decodes() as seen:
        run.trainer.train()
    assert [name for name, _ in seen] == ["0.mp4", "1.mp4"]
    assert run.counts["patches"] == 3 * 4 * 6 + 2 * 4 * 4
    assert metric(run, "frames") == [6, 4, 6, 6, 4] and metric(run, "decoded_frames") == [6, 4, 0, 0, 0]
    assert sum(metric(run, "tokens_saved")) == run.trainer._sharing.saved > 0
    for name in ("video_wait_seconds", "sampling_seconds", "update_seconds"):
        assert len(seconds := metric(run, name)) == 5 and min(seconds) > 0


def test_old_features_make_room_for_new_ones(files):
    """The store holds one clip. Each generation's clip is encoded once, for sampling and the update together."""
    rows = [files["rows"][1], files["rows"][2], files["rows"][2], files["rows"][1]]
    count_work(run := ours(files, rows=rows, options={"freeze_tower": True}, max_steps=4, **ONE))
    store = run.trainer._encoded

    class Shrinking(transformers.TrainerCallback):
        def on_step_end(self, _, state, *__, **___):
            if state.global_step == 1:
                store.most_bytes = store.bytes

    run.trainer.add_callback(Shrinking)
    run.trainer.train()
    assert run.counts["patches"] == 3 * 2 * 4 * 4 and store.bytes == store.most_bytes


def test_a_changed_file_and_a_changed_tower_are_noticed(files, tmp_path):
    """The file changes after the next generation has been decoded ahead."""
    path = shutil.copy(files["rows"][1]["video"], tmp_path / "clip.mp4")
    count_work(
        run := ours(
            files, rows=[{"prompt": "What?", "video": str(path)}], options={"freeze_tower": True}, max_steps=4, **ONE
        )
    )
    pixels, patches = [], []

    class Changing(transformers.TrainerCallback):
        def on_step_end(self, _, state, *__, model, **___):
            pixels.append(run.trainer._generation.prompts[0]["pixel_values_videos"])
            patches.append(run.counts.pop("patches", 0))
            if state.global_step == 1:
                for job in run.trainer._intake._ahead._jobs.values():
                    job.result()
                save_clip(path, 4, seed=9)
            elif state.global_step == 3:
                model.model.visual.merger.linear_fc2.bias.data += 1

    run.trainer.add_callback(Changing)
    run.trainer.train()
    assert not torch.equal(pixels[0], pixels[1]) and torch.equal(pixels[1], vlk.load_video(path).frames)
    assert patches == [32, 32, 0, 32]


def test_a_fork_waits_for_the_decoders(files):
    """A child that inherits a live decoder hangs when it frees it."""
    trainer, order, read = ours(files, **ONE).trainer, [], container.read_container
    began, forking = threading.Event(), threading.Event()

    def slow(*arguments):
        began.set()
        forking.wait()
        order.append(read(*arguments) and "decoded")

    with patch.object(container, "read_container", slow):
        trainer._intake.start(files["rows"][:1])
        began.wait()
        child = multiprocessing.get_context("fork").Process(target=int)
        threading.Timer(0.2, forking.set).start()
        child.start()
        order.append("forked")
        child.join()
    assert order == ["decoded", "forked"]


def test_a_checkpoints_processor_gives_the_prompt_that_was_trained_on(files):
    row, options = files["rows"][0], {"frames": 4, "max_pixels": 2048}
    run = ours(files, rows=[row], options=options, save_strategy="steps", save_steps=1, **ONE)
    run.trainer.train()
    (trained,) = run.trainer._generation.prompts
    chat = [{"role": "user", "content": [{"video": row["video"]}, {"text": row["prompt"][0]["content"]}]}]
    saved = transformers.AutoProcessor.from_pretrained(f"{run.trainer.args.output_dir}/checkpoint-1")
    prompt = vlk.chat_prompt(saved, chat)
    assert all(torch.equal(prompt[name], trained[name]) for name in ("input_ids", "pixel_values_videos"))
    assert vlk.chat_prompt(run.trainer.processing_class, chat)["input_ids"].numel() > prompt["input_ids"].numel()


def _decodes_in_a_group(rank, files):
    join_ranks(rank, 2)
    rows = with_videos(files, 4)
    rows += [row | {"prompt": [{"role": "user", "content": "Why?"}]} for row in rows[:2]]
    sizes = ONE | {"gradient_accumulation_steps": 3, "max_steps": 3, "shuffle_dataset": True}
    run = ours(files, rows=rows, ddp_backend="gloo", options={"cp_size": 2}, **sizes)
    with decodes() as seen:
        run.trainer.train()
    assert threading.main_thread() not in {thread for _, thread in seen}
    return Counter(name for name, _ in seen), metric(run, "decoded_frames")


def test_each_frame_is_decoded_once_in_a_context_parallel_group(files):
    """Three groups on two ranks, so that one straddles them, into a second epoch."""
    (first, frames), (second, _) = run_ranks(2, _decodes_in_a_group, files)
    assert first + second == dict.fromkeys(["0.mp4", "1.mp4", "2.mp4", "4.mp4"], 1)
    assert sum(frames) == 6 + 4 + 4 + 6
