"""Episodes whose tools return images and clips, against the stock trainer on the whole conversations."""

import json
import os
import runpy
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl
from PIL import Image
from torch.utils._python_dispatch import _disable_current_modes

import vlkernels as vlk
from instruments.hosts.trl_run import StockWithVideo, allow_fsdp_on_cpu, join_ranks, save_clip, save_model
from tests.integrations.trainers.comparing import assert_small
from tests.integrations.trl.runs import Run, count_work, errors_between, ours
from tests.support.processes import ROOT
from tests.support.ranks import run_ranks
from vlkernels.integrations.trl.rollouts import Rollouts
from vlkernels.models.small import small_processor

SIZES = {"max_completion_length": 600, "activation_checkpointing": False, "top_k": 1}
LOOK, ZOOM, PAST_THE_END = ("look", {"seed": 1}), ("zoom", {"start": 1, "end": 2}), ("zoom", {"start": 50, "end": 60})
FIRST_CALLS = [LOOK, ZOOM, None, PAST_THE_END]  # by a row's place in its group. LOOK is followed by another call


def tool_processor():
    processor = small_processor()
    processor.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3_vl.jinja").read_text()
    return processor


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(64, 64, 3), dtype=np.uint8))


class Player:
    def reset(self, video, **_):
        self.video = video
        return " Think."

    def look(self, seed: int):
        """Look.

        Args:
            seed: Where.
        """
        return [picture(seed), "There."]

    async def zoom(self, start: float, end: float):
        """Zoom.

        Args:
            start: From.
            end: To.
        """
        return {"type": "video", "video": self.video, "video_start": start, "video_end": end, "num_frames": 2}


def call_ids(call):
    text = f"<tool_call>\n{json.dumps({'name': call[0], 'arguments': call[1]})}\n</tool_call><|im_end|>"
    return small_processor().tokenizer.encode(text)


def scripted(first_calls=FIRST_CALLS):
    """The sampler really runs. A random model calls no tool, so calls take the place of some of its replies."""
    sample, decode = Rollouts._sample, small_processor().decode

    def with_calls(self, prompts, sizes, lengths):
        groups = sample(self, prompts, sizes, [min(length, 4) for length in lengths])
        for prompt, group in zip(prompts, groups, strict=True):
            text = decode(prompt["input_ids"][0])
            calls = (
                first_calls
                if "<tool_response>" not in text
                else [ZOOM] * text.endswith("There.\n</tool_response><|im_end|>\n<|im_start|>assistant\n")
            )
            for place, call in enumerate(calls[: len(group)]):
                group[place] = call_ids(call) if call else group[place]
        return groups

    return patch.object(Rollouts, "_sample", with_calls)


def stock_episode(processor, messages, tools):
    """The processor's own output for a conversation, whose clips are loaded as their parts ask."""
    parts = [part for one in messages if isinstance(one["content"], list) for part in one["content"]]
    load = lambda part: vlk.load_video(  # noqa: E731
        part["video"], part.get("num_frames", 180), start=part.get("video_start"), end=part.get("video_end")
    )
    videos = [load(part) for part in parts if part["type"] == "video"]
    return processor(
        text=[processor.apply_chat_template(messages, tools=tools, add_generation_prompt=True)],
        images=[part["image"] for part in parts if part["type"] == "image"] or None,
        videos=[video.frames for video in videos],
        video_metadata=[dict(video.metadata) for video in videos],
        do_sample_frames=False,
        return_tensors="pt",
    )


class StockWithEpisodes(StockWithVideo):
    """`prompts` holds each episode up to its last reply. Of those that a row starts with, the longest is its own."""

    def _call(self, model, input_ids, attention_mask, **inputs):
        rows = [ids[mask != 0].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)]
        longest_first = sorted(self.prompts, key=lambda one: -one["input_ids"].numel())
        starts = [one["input_ids"][0].tolist() for one in longest_first]
        found = [
            next(one for one, ids in zip(longest_first, starts, strict=True) if row[: len(ids)] == ids) for row in rows
        ]
        for name in ("pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw"):
            if tensors := [one[name] for one in found if name in one]:
                inputs[name] = torch.cat(tensors)
        config = self.model.config
        types = (input_ids == config.image_token_id) + 2 * (input_ids == config.video_token_id)
        return model(input_ids=input_ids, attention_mask=attention_mask, mm_token_type_ids=types, **inputs)


def stock_replaying(run, files, rows, conversations, completions, tools, arguments):
    """`conversations` have each row's first turns, and then its later ones but for the last reply."""
    processor = tool_processor()
    prompts = [stock_episode(processor, first, tools)["input_ids"][0].tolist() for first, _ in conversations]
    episodes = [stock_episode(processor, first + later, tools) for first, later in conversations]
    start, stop = processor.tokenizer.encode("<|im_start|>assistant\n"), processor.tokenizer.eos_token_id
    masks = []
    for prompt, episode, completion in zip(prompts, episodes, completions, strict=True):
        whole, known = prompt + completion, episode["input_ids"][0].tolist()
        assert whole[: len(known)] == known
        mask = [1]
        for place in range(len(prompt) + 1, len(whole)):
            mask.append(int(whole[place - len(start) : place] == start or (mask[-1] and whole[place - 1] != stop)))
        masks.append(mask)
    rollouts = {"prompt_ids": prompts, "completion_ids": completions, "logprobs": None, "env_mask": masks}
    options = {"rollout_func": lambda *_: dict(rollouts), "processing_class": processor}
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    stock = Run().build(StockWithEpisodes, files["dense"], rows, arguments | {"fsdp": None}, **options)
    stock.trainer.prompts = episodes
    with torch.no_grad():  # each last reply began with the likeliest token, given all the pixels
        for prompt, episode, completion in zip(prompts, episodes, completions, strict=True):
            likeliest = (
                stock.trainer.model.model(**episode).last_hidden_state[0, -1] @ stock.trainer.model.lm_head.weight.T
            )
            assert (prompt + completion)[episode["input_ids"].numel()] == likeliest.argmax()
    stock.trainer.train()
    return errors_between(run, stock)


def with_tools(files, first_calls=FIRST_CALLS, options=None, **arguments):
    rows, arguments = [files["rows"][0], files["rows"][1], files["rows"][4]], SIZES | arguments
    options = {"environment_factory": Player, "processing_class": tool_processor()} | (options or {})
    count_work(run := ours(files, rows=rows, options=options, **arguments))
    said, (reward,) = [], run.trainer.reward_funcs

    def noting(prompts, completions, **columns):
        said.extend((list(first), later[:-1]) for first, later in zip(prompts, completions, strict=True))
        return reward(**columns)

    run.trainer.reward_funcs = [noting]
    with scripted(first_calls):
        run.trainer.train()
    with _disable_current_modes():
        tools = run.trainer.tools
        return stock_replaying(run, files, rows, said, run.completions[0], tools, arguments), run, said


def test_turns_with_images_and_clips(files, record_property):
    errors, run, said = with_tools(files, beta=0.1, log_completions=True, num_completions_to_print=0)
    assert_small(errors, record_property)
    assert [len(later) for _, later in said] == [4, 2, 0, 2] * 2
    assert "error" in said[3][1][1]["content"] and said[0][0][-1]["content"][-1]["text"] == " Think."
    assert run.trainer.state.log_history[0]["tools/failure_frequency"] == 1 / 4
    first_video, second_video, image, zooms = 3 * 6, 2 * 4, 4, 6 + 4
    assert run.counts["video tokens"] == first_video + second_video + 2 * image + 2 * zooms, "each shared start once"


def test_each_round_of_sampling_runs_a_groups_start_once(files):
    options = {"environment_factory": Player, "processing_class": tool_processor()}
    run = ours(files, options=options, gradient_accumulation_steps=2, **SIZES)
    tokens = []
    layer = run.trainer.model.model.language_model.layers[0]
    layer.self_attn.k_proj.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].shape[:-1].numel()))
    with scripted([ZOOM, ZOOM, PAST_THE_END, PAST_THE_END]):
        run.trainer.train()
    prompt = run.trainer._generation.prompts[0]["input_ids"].numel()
    first_round, second_round, update = (count for count in tokens if count > 4)
    assert prompt == first_round < second_round <= update < 1.5 * prompt


def test_a_tools_own_mistake_is_named(files):
    def look(seed: int):
        """Look.

        Args:
            seed: Where.
        """
        return {"type": "image", "image": picture(seed), "pixels": 4096}

    run = ours(files, options={"tools": [look], "processing_class": tool_processor()}, **SIZES)
    with scripted([LOOK]), pytest.warns(UserWarning, match=r"a tool's result cannot be shown.*pixels"):
        run.trainer.train()
    assert run.trainer.state.log_history[0]["tools/failure_frequency"] == 1


def test_a_result_that_is_too_long_is_taken_back_with_its_pixels(files):
    run = ours(
        files, options={"environment_factory": Player, "processing_class": tool_processor()}, max_completion_length=90
    )
    with scripted():
        run.trainer.train()
    assert run.completions[0][:2] == [call_ids(LOOK), call_ids(ZOOM)]
    assert not run.trainer._generation._episodes and run.gradients


def _on_two_ranks(rank, files, case):
    join_ranks(rank, 2)
    allow_fsdp_on_cpu()
    return with_tools(files, ddp_backend="gloo", **case)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        {"options": {"cp_size": 2}, "gradient_accumulation_steps": 3},  # a group straddles the ranks
        # One rank's rows call no tool, and it has to gather the weights with the other.
        {"options": {"cp_size": 2}, "gradient_accumulation_steps": 1, "first_calls": [LOOK, ZOOM], "fsdp": True},
    ],
    ids=["ddp", "fsdp2"],
)
def test_turns_at_cp2(files, case, record_property):
    for errors in run_ranks(2, _on_two_ranks, files, case):
        assert_small(errors, record_property)


def rollout_with_media(said, chats, trainer, spoil=dict):
    """Every other row is shown an image, and the rest a clip."""
    processor, result = (
        trainer.processing_class,
        {"prompt_ids": [], "completion_ids": [], "env_mask": [], "episodes": []},
    )
    for row, (chat, prompt) in enumerate(zip(chats, trainer.rollout_prompts, strict=True)):
        clip = {"type": "video", "video": chat[0]["content"][0]["video"], "video_start": 1, "num_frames": 2}
        turn = {"role": "user", "content": [{"type": "image", "image": picture(row)} if row % 2 else clip]}
        text = f"Row {row} of rank {trainer.accelerator.process_index}"
        episode, mask = vlk.append_turn(
            processor, prompt, None, processor.tokenizer.encode(f"{text}<|im_end|>"), [turn]
        )
        episode, mask = vlk.append_turn(processor, episode, mask, trainer.last_reply(episode))
        said.append((chat, [{"role": "assistant", "content": text}, turn]))
        length = prompt["input_ids"].shape[1]
        result["prompt_ids"].append(prompt["input_ids"][0].tolist())
        result["completion_ids"].append(episode["input_ids"][0, length:].tolist())
        result["env_mask"].append(mask[length:].int().tolist())
        result["episodes"].append(episode)
    return spoil(result | {"logprobs": None})


def with_rollout_func(files, options=None, spoil=dict, **arguments):
    said, rows, arguments = [], files["rows"][:3], SIZES | arguments
    options = {"rollout_func": partial(rollout_with_media, said, spoil=spoil), "processing_class": tool_processor()} | (
        options or {}
    )
    run = ours(files, rows=rows, options=options, **arguments)
    alone = vlk.patch(transformers.AutoModelForImageTextToText.from_pretrained(files["dense"]))
    run.trainer.last_reply = lambda episode: vlk.sample_group(alone, episode, 1, 3, temperature=0).tokens[0]
    run.trainer.train()
    assert "episodes" not in run.columns
    with _disable_current_modes():
        return stock_replaying(run, files, rows, said, run.completions[0], None, arguments)


def test_a_rollout_function_with_images_and_clips(files, record_property):
    assert_small(with_rollout_func(files, gradient_accumulation_steps=2), record_property)


def _rollouts_on_two_ranks(rank, files):
    join_ranks(rank, 2)
    return with_rollout_func(files, {"cp_size": 2}, ddp_backend="gloo", gradient_accumulation_steps=1)


@pytest.mark.slow
def test_a_rollout_function_at_cp2(files, record_property):
    for errors in run_ranks(2, _rollouts_on_two_ranks, files):
        assert_small(errors, record_property)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda result: result | {"episodes": result["episodes"][::-1]}, "episode 0 of rollout_func is not"),
        (lambda result: result | {"env_mask": None}, "and no env_mask"),
        (lambda result: result | {"episodes": None}, "without pixels"),
    ],
)
def test_episodes_that_do_not_fit(files, spoil, message):
    with pytest.raises(ValueError, match=message):
        with_rollout_func(files, spoil=spoil, gradient_accumulation_steps=2)


def test_the_example_that_zooms(tmp_path, monkeypatch, capsys):
    """A small random model stands under the hub name, so this is of the program, and not of its learning."""
    tool_processor().save_pretrained(save_model(tmp_path / "Qwen/Qwen3-VL-2B-Instruct", num_hidden_layers=3))
    save_clip(tmp_path / "data/a.mp4", 8)
    (tmp_path / "data/metadata.jsonl").write_text(
        json.dumps({"file_name": "a.mp4", "prompt": "What?", "solution": "A"})
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    flags = "--max_steps 1 --logging_steps 1 --per_device_train_batch_size 2 --num_generations 2 --report_to none"
    monkeypatch.setattr(sys, "argv", ["example", "data", *flags.split()])
    with scripted([ZOOM]):
        runpy.run_path(str(ROOT / "examples/zoom_agent.py"), run_name="__main__")
    said = capsys.readouterr().out
    assert (
        "'tools/call_frequency': '0.5', 'tools/failure_frequency': '0'" in said and "'vlkernels/frames': '11'" in said
    )
