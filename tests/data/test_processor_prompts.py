"""`chat_prompt` and `video_prompt` against other models' processors, which decode the files themselves here."""

import copy

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import vlkernels as vlk
from tests.support.models import processor as qwen3_processor
from tests.support.processors import PROCESSORS, text_tokenizer
from vlkernels.packing.frames import Frames

TOKENIZED = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
QUESTION = {"type": "text", "text": "What happens?"}
GRIDS = ["glm4v", "qwen2_vl", "qwen2_5_vl"]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def assert_same(prompt, expected):
    assert prompt.keys() == expected.keys() - {"video_metadata"}
    for name, value in prompt.items():
        value = value.to(torch.float32) if isinstance(value, Frames) else value
        assert value.dtype == expected[name].dtype and torch.equal(value, expected[name]), name


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Five seconds of 150x70 noise, so that another frame or a second resize shows."""
    file, random = str(tmp_path_factory.mktemp("prompts") / "a.mp4"), np.random.default_rng(0)
    with av.open(file, "w") as container:
        stream = container.add_stream("libx264rgb", rate=6, width=150, height=70, pix_fmt="rgb24")
        for pixels in random.integers(256, size=(30, 70, 150, 3), dtype=np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return file


@pytest.fixture(scope="module")
def image():
    return Image.fromarray(np.random.default_rng(1).integers(256, size=(90, 200, 3), dtype=np.uint8))


@pytest.fixture(autouse=True)
def stock_decodes_with_pyav(monkeypatch):
    def fetch(_, paths, sample_indices_fn=None):
        read = transformers.video_utils.load_video
        return zip(*(read(one, backend="pyav", sample_indices_fn=sample_indices_fn) for one in paths), strict=True)

    monkeypatch.setattr(transformers.video_processing_utils.BaseVideoProcessor, "fetch_videos", fetch)


def of_frames(processor, video, metadata=None, **options):
    text = processor.apply_chat_template(user({"type": "video"}, QUESTION), add_generation_prompt=True)
    options |= {"video_metadata": [video.metadata | (metadata or {})], "do_sample_frames": False}
    options["add_special_tokens"] = not text.startswith("<s>")
    return text, processor(text=[text], videos=[[video.frames]], return_tensors="pt", **options)


@pytest.mark.parametrize("kinds", [(), ("video",), ("image", "image"), ("video", "video")], ids=str)
@pytest.mark.parametrize("name", PROCESSORS)
def test_a_chat_is_the_processors_own(name, kinds, path, image):
    processor, data = PROCESSORS[name](), {"video": path, "image": image}
    messages = user(*({"type": kind, kind: data[kind]} for kind in kinds), QUESTION)
    assert_same(vlk.chat_prompt(processor, messages), processor.apply_chat_template(messages, **TOKENIZED))


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_loaded_video_keeps_its_frames(name, path):
    processor, video = PROCESSORS[name](), vlk.load_video(path, frames=6)
    text, expected = of_frames(processor, video)
    assert_same(vlk.video_prompt(processor, QUESTION["text"], video), expected)
    assert_same(vlk.video_prompt(processor, text, video), expected)
    assert_same(vlk.chat_prompt(processor, user({"video": path, "nframes": 6}, QUESTION)), expected)
    assert_same(
        vlk.chat_prompt(processor, user({"video": path, "nframes": 6, "max_pixels": 10**6}, QUESTION)), expected
    )


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"nframes": 6}, "frame count or the frame size differs, with 20 tokens .* and 30"), (None, "not expanded")],
)
def test_a_rollouts_other_video_is_named_when_it_is_one_run_of_ids(keys, cause, path):
    processor = PROCESSORS["qwen2_5_vl"]()
    prompt = vlk.chat_prompt(processor, user({"video": path, "nframes": 4}, QUESTION))
    ids = vlk.chat_prompt(processor, user({"video": path, **(keys or {})}, QUESTION))["input_ids"]
    ids = ids if keys else ids.unique_consecutive()[None]
    with pytest.raises(ValueError, match=cause):
        vlk.check_rollout(processor, [prompt], [ids], torch.zeros(1, 1), [[[0.0]]])


def test_the_frames_of_a_window_have_their_own_rate(path):
    part = {"video": path, "fps": 2, "video_start": 1, "video_end": 2.9}
    prompt = vlk.chat_prompt(PROCESSORS["qwen2_5_vl"](), user(part | {"min_frames": 4}))
    assert prompt["video_grid_thw"][0, 0] == 2 and prompt["second_per_grid_ts"].tolist() == [1.0]


@pytest.mark.parametrize("sampling", [{"fps": 1.3}, {"num_frames": 6}], ids=str)
def test_a_processor_that_gives_a_video_one_rate_picks_its_own_frames(sampling, path):
    processor, messages = copy.deepcopy(PROCESSORS["qwen2_5_vl"]()), user({"type": "video", "video": path}, QUESTION)
    vars(processor.video_processor).update(sampling, do_sample_frames=True)
    assert_same(vlk.chat_prompt(processor, messages), processor.apply_chat_template(messages, **TOKENIZED))


def test_a_loaded_videos_limit_holds_for_tokens_of_another_side(path):
    processor, video = PROCESSORS["qwen2_5_vl"](), vlk.load_video(path, 4, max_pixels=6300, token_side=28)
    assert video.frames.shape == (4, 3, 28, 112)
    assert torch.equal(vlk.video_prompt(processor, "Why?", video)["pixel_values_videos"], video.frames)
    video = vlk.load_video(path, 4, max_pixels=9000)  # 64 x 128
    assert vlk.video_prompt(processor, "Why?", video)["pixel_values_videos"].shape == (4, 3, 56, 140)
    video = vlk.load_video(path, 4, max_pixels=10_500)  # 70 x 150 as it is
    small = vlk.chat_prompt(processor, user({"video": video, "max_pixels": 7000}))["pixel_values_videos"]
    assert small.shape == (4, 3, 56, 112)


@pytest.mark.parametrize("keys", [{"max_pixels": 6000}, {"resized_height": 28, "resized_width": 112}], ids=str)
@pytest.mark.parametrize("name", GRIDS)
def test_a_size_is_reached_in_one_resize(name, keys, path, image):
    processor, size = PROCESSORS[name](), {"shortest_edge": 28 * 28, "longest_edge": 6000}
    per_frame = size | {"longest_edge": 6000 * (4 if name == "glm4v" else 1)}  # its budget is the clip's
    prompt = vlk.chat_prompt(processor, user({"video": path, "nframes": 4, **keys}, QUESTION))
    assert prompt["video_grid_thw"].tolist() == [[2, 2, 8]]
    assert_same(prompt, of_frames(processor, vlk.load_video(path, frames=4), size=per_frame)[1])
    prompt = vlk.chat_prompt(processor, user({"image": image, **keys}, {"image": image}))
    limited = processor.image_processor([image], size=size | {"longest_edge": 6000 * (2 if name == "glm4v" else 1)})
    rows = [limited["pixel_values"], processor.image_processor([image])["pixel_values"]]
    assert torch.equal(prompt["pixel_values"].to(torch.float32), torch.cat(list(map(torch.as_tensor, rows))))


def test_tools_and_the_templates_arguments():
    tools, messages = [{"type": "function", "function": {"name": "rewind"}}], user(QUESTION)
    qwen3 = copy.deepcopy(qwen3_processor())
    qwen3.chat_template = PROCESSORS["internvl"]().chat_template
    for processor in (qwen3, PROCESSORS["internvl"]()):
        prompt = vlk.chat_prompt(processor, messages, tools=tools, chat_template_kwargs={"thinking": True})
        assert_same(prompt, processor.apply_chat_template(messages, tools=tools, thinking=True, **TOKENIZED))
        assert "rewind" in (text := processor.decode(prompt["input_ids"][0])) and text.endswith("Hmm.")


def test_text_as_a_string_or_as_parts():
    tokenizer, plain = text_tokenizer(), [{"role": "user", "content": QUESTION["text"]}]
    for messages in (plain, user({"text": "What "}, {"text": "happens?"})):
        assert_same(vlk.chat_prompt(tokenizer, messages), tokenizer.apply_chat_template(plain, **TOKENIZED))
    processor = PROCESSORS["smolvlm"]()
    assert_same(vlk.chat_prompt(processor, plain), processor.apply_chat_template(user(QUESTION), **TOKENIZED))


@pytest.mark.parametrize("make", [text_tokenizer, PROCESSORS["smolvlm"]])
def test_a_rollouts_ids_are_checked(make):
    prompt, logprobs = vlk.chat_prompt(make(), user(QUESTION)), torch.zeros(1, 1)
    assert vlk.check_rollout(make(), [prompt], [prompt["input_ids"]], logprobs, [[[0.0]]]).ok
    other = vlk.chat_prompt(make(), user({"text": "What happened?"}))["input_ids"]
    with pytest.raises(ValueError, match=r"text differs from token \d+, with .*happens.*happened"):
        vlk.check_rollout(make(), [prompt], [other], logprobs, [[[0.0]]])


def test_what_is_refused(path, image):
    smolvlm = PROCESSORS["smolvlm"]()
    with pytest.raises(TypeError, match="has no image processor"):
        vlk.chat_prompt(text_tokenizer(), user({"image": image}))
    with pytest.raises(TypeError, match="has no video processor"):
        vlk.video_prompt(text_tokenizer(), "What happens?", vlk.load_video(path, frames=2))
    with pytest.raises(TypeError, match="processor or tokenizer, got str"):
        vlk.chat_prompt("a/name", user(QUESTION))
    with pytest.raises(ValueError, match="would resize them again"):
        vlk.video_prompt(smolvlm, "What happens?", vlk.load_video(path, frames=2, max_pixels=4096))
    with pytest.raises(ValueError, match=r"max_pixels cannot be met.*makes 256 pixels of each frame"):
        vlk.chat_prompt(smolvlm, user({"video": path, "max_pixels": 255}))
    with pytest.raises(ValueError, match="resized_height, resized_width cannot be met"):
        vlk.chat_prompt(smolvlm, user({"image": image, "resized_height": 16, "resized_width": 16}))
