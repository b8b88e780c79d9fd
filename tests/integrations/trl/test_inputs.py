"""Datasets as people write them, and what the trainer refuses."""

import shutil
from contextlib import nullcontext
from importlib import metadata
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl
from PIL import Image

import vlkernels as vlk
from tests.integrations.trl.runs import ours
from vlkernels.cli.main import main
from vlkernels.integrations.rewards import answer_reward
from vlkernels.models.small import small_processor

QUESTION = {"type": "text", "text": "What?"}
ONE_GROUP = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "max_completion_length": 1}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def prompt_of(files, rows, arguments=None, **options):
    """What the trainer makes of the first row."""
    trainer = ours(files, rows=rows, options=options, **ONE_GROUP | (arguments or {})).trainer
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
        [{"prompt": "What?", "video": path, "videos": []}],
        [{"prompt": "What?", "video": path, "videos": [path], "video_path": path, "fps": 2.0}],
        datasets.Dataset.from_list([{"prompt": "What?", "clip": path}]).cast_column("clip", datasets.Video()),
        [{"prompt": user({"type": "video"}, QUESTION), "video": path}],
        [{"prompt": user({"type": "video", "video": path}, QUESTION)}],
        [{"prompt": user({"type": "video", "url": f"file://{path}"}, QUESTION), "video": path}],
        datasets.Dataset.from_list([{"prompt": "What?", "videos": [path]}]).cast(listed),
        datasets.load_dataset("videofolder", data_dir=str(tmp_path), split="train", cache_dir=str(tmp_path / ".cache")),
    ):
        assert_same(prompt_of(files, rows), vlk.load_video(path))


def test_columns_that_are_chosen_or_that_the_trainer_would_remove(files):
    path, other = (row["video"] for row in files["rows"][:2])
    rows = [{"prompt": "What?", "video_path": path, "video": other, "video_start": 1.0}]
    prompt = prompt_of(files, rows, {"remove_unused_columns": True}, media_columns=["video_path"])
    assert_same(prompt, vlk.load_video(path, start=1))
    assert len(prompt_of(files, [{"prompt": "What?", "video": path, "videos": [other]}])["video_grid_thw"]) == 2
    for none in ([], [""]):
        assert prompt_of(files, rows, media_columns=none).keys() == {"input_ids"}


def test_images_under_any_names(files):
    rows = [{"prompt": "What?", "before": Image.new("RGB", (64, 64)), "after": Image.new("RGB", (64, 64))}]
    rows[0]["file_name"] = "its name in another dataset.jpg"
    assert prompt_of(files, rows)["image_grid_thw"].tolist() == [[1, 4, 4]] * 2


def test_media_that_the_model_would_not_see_are_refused(files, tmp_path):
    (path, other), image = (row["video"] for row in files["rows"][:2]), Image.new("RGB", (64, 64))
    image.save(tmp_path / "0.png")
    for row, options, message in (
        ({"source": path}, {}, "the column source holds .*0.mp4"),
        ({"video_url": "a/b.mp4"}, {}, "the column video_url holds a/b.mp4"),
        ({"frames_folder": str(tmp_path)}, {}, "the column frames_folder holds"),
        ({"video": path, "extra": {"views": [other]}}, {}, "the column extra holds .*1.mp4"),
        ({"prompt": user({"video": path}, QUESTION), "video": other}, {}, "the column video holds .*1.mp4"),
        ({"image": image, "mask": image}, {}, "the columns image, mask all hold media"),
        ({"video_id": "0"}, {"frames": 4}, r"frames apply to videos .* \['prompt', 'video_id'\]"),
        ({"video": None}, {"max_pixels": 4096}, "max_pixels apply to videos"),
        ({"video": path}, {"media_columns": ["clip"]}, "media_columns names clip"),
        ({"video": path, "fps": 1}, {}, "fps column, says that .* rename it to sample_fps"),
    ):
        with pytest.raises(ValueError, match=message):
            prompt_of(files, [{"prompt": "What?"} | row], **options)


@pytest.mark.parametrize(
    ("size", "max_pixels", "limits"),
    [((640, 480), 16_384, (8192, 16_384)), ((640, 480), 10**6, (8192, 65_536)), ((32, 32), 16_384, (8192, 16_384))],
)
def test_max_pixels_bounds_images_within_the_processors_limits(files, size, max_pixels, limits):
    processor, image = small_processor(), Image.new("RGB", size)
    processor.image_processor.size = transformers.image_utils.SizeDict(shortest_edge=8192, longest_edge=65_536)
    prompt = prompt_of(files, [{"prompt": "What?", "image": image}], processing_class=processor, max_pixels=max_pixels)
    wanted = processor.image_processor([image], min_pixels=limits[0], max_pixels=limits[1])
    assert prompt["image_grid_thw"].tolist() == wanted["image_grid_thw"].tolist()


def test_a_string_gets_the_chat_template_once(files):
    processor, path = small_processor(), files["rows"][0]["video"]
    chat = processor.apply_chat_template(user(QUESTION), add_generation_prompt=True)
    for text in ("What?", chat):
        prompt = prompt_of(files, [{"prompt": text, "video": None}, {"prompt": "Why?", "video": path}])
        assert processor.decode(prompt["input_ids"][0]) == chat
    assert processor.decode(prompt_of(files, [{"prompt": "What?"}])["input_ids"][0]) == "What?"
    with pytest.raises(ValueError, match="already been through the chat template"):
        prompt_of(files, [{"prompt": chat, "video": path}])


def test_sample_fps_on_a_folder_of_frames(files, tmp_path):
    for number in range(8):
        Image.new("RGB", (64, 64), (30 * number,) * 3).save(tmp_path / f"{number}.png")
    row = {"prompt": "What?", "video": str(tmp_path)}
    assert_same(prompt_of(files, [row], sample_fps=1), vlk.load_video(tmp_path, sample_fps=1))
    assert_same(prompt_of(files, [row | {"fps": 4}], sample_fps=1), vlk.load_video(tmp_path, sample_fps=1, fps=4))


@pytest.mark.parametrize("is_from_the_policy", [True, False])
def test_a_vision_span_in_a_completion(files, is_from_the_policy):
    """From the policy it is text. From the environment it is a screenshot, whose pixels were left behind."""
    span = small_processor().tokenizer.encode(f"<|vision_start|>{'<|image_pad|>' * 4}<|vision_end|>")

    def rollout(chats, trainer):
        ids = [vlk.chat_prompt(trainer.processing_class, chat)["input_ids"][0].tolist() for chat in chats]
        completions = [[row, 5, *span, 7] for row in range(4)]
        masks = [[1, 0, *[int(is_from_the_policy)] * len(span), 1]] * 4
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None, "env_mask": masks}

    run = ours(files, options={"rollout_func": rollout}, **ONE_GROUP)
    with nullcontext() if is_from_the_policy else pytest.raises(ValueError, match=r"vision span .* without pixels"):
        run.trainer.train()
    assert len(run.gradients) == is_from_the_policy


def test_several_gpus_in_one_process(files, monkeypatch):
    monkeypatch.setattr(trl.GRPOConfig, "n_gpu", 2)
    with pytest.raises(ValueError, match="2 GPUs in one process: start one for each with torchrun"):
        ours(files)


@pytest.mark.parametrize(
    "options",
    [{"frames": 4}, {"sample_fps": 1.4}, {"sample_fps": 0.7}, {"frames": 2, "sample_fps": 2}, {"max_pixels": 2048}],
    ids=str,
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
        ({"words": "What?", "video": "a.mp4"}, r"needs a prompt.*\['words', 'video'\]"),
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
        ("generation_kwargs with num_beams:", {"generation_kwargs": {"num_beams": 2, "top_k": 5}}),
        ("cache_implementation", {"cache_implementation": "static"}),
        ("use_transformers_continuous_batching", {"use_transformers_continuous_batching": True}),
        ("max_completion_length", {"max_completion_length": None}),
        ("top_k with use_vllm", {"use_vllm": True}),
        ("cast_lm_head_to_fp32", {"cast_lm_head_to_fp32": True}),
        ("neftune_noise_alpha", {"neftune_noise_alpha": 5}),
        ("lomo", {"optim": "adalomo"}),
        ("video_cache must be", {"options": {"video_cache": 4}}),
        ("media_root must be", {"options": {"media_root": "nowhere"}}),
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


@pytest.mark.parametrize("has_video", [True, False])
@pytest.mark.parametrize("roles", [("narrator",), ("user", "system"), ("system", "user", "assistant", "tool", "user")])
def test_a_turn_that_qwens_template_leaves_out(files, roles, has_video):
    processor = small_processor()
    processor.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3_vl.jinja").read_text()
    row = {"prompt": [{"role": role, "content": "What?"} for role in roles]}
    row |= {"video": files["rows"][0]["video"]} if has_video else {}
    refusal = pytest.raises(ValueError, match=f"leaves out message {len(roles) - 1}, whose role is '{roles[-1]}'")
    with refusal if len(roles) < 3 else nullcontext():
        prompt = prompt_of(files, [row], processing_class=processor)
        assert processor.decode(prompt["input_ids"][0]).count("What?") == len(roles)


def test_an_answer_in_a_thought_that_the_template_opened_is_not_rewarded(files):
    processor = small_processor()
    processor.chat_template += "{% if add_generation_prompt %}<think>\n{% endif %}"
    run = ours(files, options={"processing_class": processor}, **ONE_GROUP)
    run.trainer.train()
    columns = run.columns
    said = ["<answer>A</answer>, or", "Hm.</think><answer>A</answer>", "Hm.</think>A"]
    replies = [[{"role": "assistant", "content": text}] for text in said]
    replies.append([{"role": "assistant", "reasoning_content": "Hm.", "content": "A"}])
    assert answer_reward(replies, ["A"] * 4, columns["prompts"], columns["thought_is_open"]) == [0, 1, 1, 1]
