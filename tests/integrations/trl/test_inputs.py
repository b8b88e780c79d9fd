"""Datasets as people write them, and what the trainer refuses."""

import shutil
from importlib import metadata
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl

import vlkernels as vlk
from tests.integrations.trl.runs import ours
from vlkernels.cli.main import main
from vlkernels.integrations.hf.small_models import small_processor
from vlkernels.integrations.rewards import answer_reward, compute_score

QUESTION = {"type": "text", "text": "What?"}
ONE_GROUP = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "max_completion_length": 1}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def prompt_of(files, rows, **options):
    """What the trainer makes of the first row."""
    trainer = ours(files, rows=rows, options=options, **ONE_GROUP).trainer
    trainer.model.train()
    trainer._generate_and_score_completions(next(iter(trainer.get_train_dataloader())))
    return trainer._generation.prompts[0]


def assert_same(prompt, video, **options):
    wanted = vlk.video_prompt(small_processor(), "What?", video, **options)
    assert torch.equal(prompt["input_ids"], wanted["input_ids"])
    assert torch.equal(prompt["pixel_values_videos"], wanted["pixel_values_videos"])


def test_every_way_to_give_a_video(files, tmp_path):
    path = files["rows"][0]["video"]
    shutil.copy(path, tmp_path / "a clip.mp4")
    (tmp_path / "metadata.csv").write_text("file_name,prompt\na clip.mp4,What?\n")
    listed = datasets.Features(prompt=datasets.Value("string"), videos=datasets.List(datasets.Video()))
    for rows in (
        [{"prompt": "What?", "video": path}],
        [{"prompt": "What?", "video": Path(path).read_bytes()}],
        [{"prompt": user(QUESTION), "videos": [path]}],
        [{"prompt": user({"type": "video"}, QUESTION), "video": path}],
        [{"prompt": user({"type": "video", "video": path}, QUESTION)}],
        [{"prompt": user({"type": "video", "url": f"file://{path}"}, QUESTION), "video": path}],
        datasets.Dataset.from_list([{"prompt": "What?", "videos": [path]}]).cast(listed),
        datasets.load_dataset("videofolder", data_dir=str(tmp_path), split="train", cache_dir=str(tmp_path / ".cache")),
    ):
        assert_same(prompt_of(files, rows), vlk.load_video(path))


@pytest.mark.parametrize(
    "options", [{"frames": 4}, {"sample_fps": 1.4}, {"frames": 2, "sample_fps": 2}, {"max_pixels": 2048}], ids=str
)
def test_the_frame_options_are_load_videos(files, options):
    path = files["rows"][0]["video"]
    prompt = prompt_of(files, [{"prompt": "What?", "video": path}], **options)
    assert_same(prompt, vlk.load_video(path, **options), keep_size=True)


def test_a_parts_own_keys_win(files):
    path = files["rows"][0]["video"]
    rows = [{"prompt": user({"type": "video", "video": path, "nframes": 4}, QUESTION)}]
    assert_same(prompt_of(files, rows, frames=2, sample_fps=0.1), vlk.load_video(path, 4))


def test_the_templates_options_reach_a_prompt_with_a_video(files):
    processor = small_processor()
    processor.chat_template += "{{ ending }}"
    options = {"options": {"processing_class": processor}, "chat_template_kwargs": {"ending": "So:"}}
    (run := ours(files, **options, **ONE_GROUP)).trainer.train()
    assert processor.decode(run.trainer._generation.prompts[0]["input_ids"][0]).endswith("assistant\nSo:")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "What?", "video": "nowhere.mp4"}, "nowhere.mp4"),
        ({"prompt": user({"type": "video"}, QUESTION)}, "1 video parts without data, but its row has 0"),
        ({"question": "What?", "video": "a.mp4"}, r"needs a prompt.*\['question', 'video'\]"),
    ],
)
def test_bad_rows(files, row, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        prompt_of(files, [row])


def test_a_video_for_a_text_model(files):
    with pytest.raises(ValueError, match="needs a model with a tower"):
        ours(files, model="text", rows=[row | {"prompt": "What?"} for row in files["rows"]]).trainer.train()


def test_a_rollout_function_with_other_ids(files):
    def rollout(chats, _):
        return {"prompt_ids": [[1, 2]] * len(chats), "completion_ids": [[3]] * len(chats), "logprobs": None}

    with pytest.raises(ValueError, match=r"rollout_func gave other prompt_ids \(2\)"):
        ours(files, options={"rollout_func": rollout}).trainer.train()


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("min_p", {"min_p": 0.1}),
        ("repetition_penalty", {"repetition_penalty": 1.1}),
        ("generation_kwargs", {"generation_kwargs": {"num_beams": 2}}),
        ("cache_implementation", {"cache_implementation": "static"}),
        ("use_transformers_continuous_batching", {"use_transformers_continuous_batching": True}),
        ("max_completion_length", {"max_completion_length": None}),
        ("top_k with use_vllm", {"use_vllm": True}),
        ("cast_lm_head_to_fp32", {"cast_lm_head_to_fp32": True}),
        ("neftune_noise_alpha", {"neftune_noise_alpha": 5}),
        ("lomo", {"optim": "adalomo"}),
        ("tools", {"options": {"tools": [len]}}),
        ("environment_factory", {"options": {"environment_factory": dict}}),
        ("cp_size=2 must divide", {"options": {"cp_size": 2}}),
        ("frames", {"options": {"frames": 0}}),
    ],
)
def test_refused_by_name_with_the_model_untouched(files, name, case):
    model = transformers.AutoModelForImageTextToText.from_pretrained(files["dense"])
    with pytest.raises(ValueError, match=name):
        ours(files, **case | {"options": case.get("options", {}) | {"instance": model}}, with_lora=True)
    assert_untouched(model)


def assert_untouched(model):
    assert not any("forward" in vars(module) for module in model.modules())
    assert not any("lora" in name for name, _ in model.named_parameters())


def test_a_missing_hook_is_an_error_before_anything_is_changed(files, monkeypatch):
    model = transformers.AutoModelForImageTextToText.from_pretrained(files["dense"])
    monkeypatch.setattr(trl.GRPOTrainer, "_tokenize_prompts", lambda self, prompts, more: None)
    with pytest.raises(ImportError, match=r"_tokenize_prompts.* the versions of trl that work are 1\.20"):
        ours(files, options={"instance": model}, with_lora=True)
    assert_untouched(model)


def test_an_untested_release_warns(files, monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "1.99.0" if name == "trl" else version(name))
    with pytest.warns(UserWarning, match=r"trl 1\.99\.0 has not been tested"):
        ours(files)


def test_trls_own_trainer_stays_as_it_is(files):
    ours(files)
    model = ours(files, kind=trl.GRPOTrainer).trainer.model
    assert model.forward.__func__.__code__.co_name == "_fused_forward"
    assert not hasattr(model, "_vlkernels")


def test_the_doctor_finds_the_hooks(capsys):
    assert main(["doctor", "--host", "trl"]) == 0
    assert "trl hooks" in capsys.readouterr().out


def test_the_answer_reward():
    said = ["Left.", "<think>up?</think> (left)", "so <answer> LEFT </answer>", "not left", "2.0", "-2", ".5", "x"]
    right = ["left"] * 4 + [2, 2, 5, None]
    assert answer_reward(said, right) == [1, 1, 1, 0, 1, 0, 0, None]
    assert answer_reward([[{"role": "assistant", "content": "b"}]], ["<answer>B</answer>"]) == [1]
    assert [compute_score(text, "Left", extra_info={}) for text in said[2:4]] == [1, 0]
    with pytest.raises(ValueError, match="column named solution"):
        answer_reward(said)
