"""`chat_prompt` against the stock processor, and its result wherever a prompt goes."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import vlkernels as vlk
from tests.data.video.test_video import write
from tests.support.models import new_model, processor
from tests.support.rollouts import generated_video, mixed_chat
from vlkernels.backends.transformers.reference import stock_logprobs
from vlkernels.integrations import sglang, vllm


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def stock(messages, videos=(), images=(), add_generation_prompt=True):
    each = [video.processor_inputs() for video in videos]
    inputs = {name: [one[name][0] for one in each] for name in ("videos", "video_metadata") if each}
    text = processor().apply_chat_template(messages, add_generation_prompt=add_generation_prompt)
    return processor()(text=[text], images=list(images) or None, do_sample_frames=False, return_tensors="pt", **inputs)


def assert_same(prompt, expected):
    assert prompt.keys() == expected.keys() - {"video_metadata"}
    for name, value in prompt.items():
        assert (value.dtype == torch.uint8) == name.startswith("pixel_values")
        assert torch.equal(value.to(expected[name].dtype), expected[name]), name


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    picture = np.random.default_rng(0).integers(256, size=(70, 150, 3), dtype=np.uint8)
    return write(tmp_path_factory.mktemp("chat") / "a.mp4", 50, (70, 150), picture=picture)


@pytest.mark.parametrize("add_generation_prompt", [True, False])
def test_videos_and_images_of_different_sizes(add_generation_prompt):
    messages, videos, images = mixed_chat()
    prompt = vlk.chat_prompt(processor(), messages, add_generation_prompt)
    expected = stock(messages, videos, images, add_generation_prompt)
    for moved in (prompt, copy.deepcopy(prompt), pickle.loads(pickle.dumps(prompt)), prompt.to("cpu")):
        assert_same(moved, expected)


def test_text_alone():
    messages = [{"role": "system", "content": "Be brief."}, *user({"type": "text", "text": "Hello"})]
    assert_same(vlk.chat_prompt(processor(), messages), stock(messages))


@pytest.mark.parametrize(
    ("keys", "arguments"),
    [
        ({}, {"sample_fps": 2}),
        ({"fps": 0.1}, {"frames": 4}),
        ({"fps": 3, "max_frames": 6}, {"frames": 6}),
        ({"nframes": 7.0, "fps": None}, {"frames": 8}),
        ({"num_frames": 7}, {"frames": 7}),
        ({"fps": 3}, {"frames": 14}),
        ({"resample_fps": 1}, {"sample_fps": 1}),
        ({"fps": 4, "video_start": 1, "video_end": 3}, {"sample_fps": 4, "start": 1, "end": 3}),
        ({"nframes": 4, "max_pixels": 4096}, {"frames": 4, "max_pixels": 4096}),
        ({"nframes": 4, "total_pixels": 8192}, {"frames": 4, "max_pixels": 4096}),
    ],
)
def test_a_files_keys(keys, arguments, path):
    messages = user({"type": "video", "video": path.as_uri(), **keys})
    assert_same(vlk.chat_prompt(processor(), messages), stock(messages, [vlk.load_video(path, **arguments)]))


def test_keys_on_a_loaded_video_and_on_a_list_of_frames(path):
    video, keys = vlk.load_video(path), {"fps": 4, "video_start": 1, "video_end": 3}
    expected = stock(user({"type": "video"}), [vlk.load_video(path, sample_fps=4, start=1, end=3)])
    assert_same(vlk.chat_prompt(processor(), user({"video": video, **keys})), expected)
    assert_same(
        vlk.chat_prompt(processor(), user({"video": list(video.frames), "fps": 10})),
        stock(user({"type": "video"}), [video]),
    )


def test_sizes_that_a_part_asks_for(path):
    image = Image.new("RGB", (200, 100))
    parts = [{"image": image, "max_pixels": 2048}, {"image": image, "min_pixels": 80_000}]
    parts += [
        {kind: data, "resized_height": 64, "resized_width": 32} for kind, data in (("image", image), ("video", path))
    ]
    prompt = vlk.chat_prompt(processor(), user(*parts))
    assert prompt["image_grid_thw"].tolist() == [[1, 2, 4], [1, 14, 26], [1, 4, 2]]
    assert prompt["video_grid_thw"].tolist() == [[5, 4, 2]]
    tiny = user({"image": image.resize((30, 30))})
    assert vlk.chat_prompt(processor(), tiny, keep_size=True)["image_grid_thw"].tolist() == [[1, 2, 2]]


@pytest.mark.parametrize("kind", ["image", "video"])
def test_a_given_size_overrides_the_limits(kind, path):
    data = {"image": Image.new("RGB", (200, 100)), "video": path}[kind]
    part = {kind: data, "resized_height": 128, "resized_width": 96, "max_pixels": 2048, "min_pixels": 1024}
    assert vlk.chat_prompt(processor(), user(part))[f"{kind}_grid_thw"][0, 1:].tolist() == [8, 6]


@pytest.mark.parametrize(
    "settings",
    [{"num_frames": 8, "fps": None}, {"fps": None, "max_frames": 12}, {"fps": 3}, {"do_sample_frames": False}],
    ids=str,
)
def test_a_file_is_sampled_as_the_processor_is_set_to(settings, path):
    own, whole = copy.deepcopy(processor()), vlk.load_video(path)
    vars(own.video_processor).update(settings)
    messages = user({"type": "video", "video": path})
    text = own.apply_chat_template(messages, add_generation_prompt=True)
    expected = own(text=[text], videos=[whole.frames], video_metadata=[whole.metadata], return_tensors="pt")
    assert_same(vlk.chat_prompt(own, messages), expected)


def test_an_image_as_datasets_and_clients_hold_it(tmp_path):
    image = mixed_chat()[2][0]
    image.save(file := tmp_path / "a.png")
    expected = stock(user({"type": "image"}), images=[image])
    for part in (
        {"type": "image", "image": file.read_bytes(), "text": None, "video": None},
        {"type": "image", "image": {"bytes": file.read_bytes(), "path": None}},
        {"type": "image", "path": str(file)},
        {"type": "image_url", "image_url": {"url": file.as_uri()}},
        {"image": io.BytesIO(file.read_bytes())},
        {"image": np.array(image)},
    ):
        assert_same(vlk.chat_prompt(processor(), user(part)), expected)


@pytest.mark.parametrize("turns", [1, 3])
def test_the_prompt_gives_the_stock_models_values(turns):
    messages, videos, images = mixed_chat()
    messages, videos, images = messages[:turns], videos[:turns], images[:turns]
    prompt, expected, model = (
        vlk.chat_prompt(processor(), messages),
        stock(messages, videos, images),
        new_model().eval(),
    )
    expected.pop("video_metadata", None)
    greedy = {"max_new_tokens": 3, "do_sample": False}
    with torch.no_grad():
        logits, generated = model(**expected).logits, model.generate(**expected, **greedy)
        beams = model.generate(**expected, **greedy, num_beams=2)
        completion = generated[0, -3:]
        logprobs = stock_logprobs(model, expected, completion)
        for prepare in (vlk.unpatch, vlk.patch):
            torch.testing.assert_close(prepare(model)(**prompt).logits, logits, atol=1e-4, rtol=0)
            assert torch.equal(model.generate(**prompt, **greedy), generated)
            assert torch.equal(model.generate(**prompt, **greedy, num_beams=2), beams)
        torch.testing.assert_close(
            vlk.completion_logprobs(model, [prompt], [[completion]])[0], logprobs, atol=1e-4, rtol=0
        )
    assert torch.equal(vlk.sample_group(model, prompt, 1, 3, temperature=0, stop_tokens=[]).tokens[0], completion)


def test_the_engines_requests_hold_every_clip():
    messages, videos, images = mixed_chat()
    prompt, expected = vlk.chat_prompt(processor(), messages), stock(messages, videos, images)
    request = vllm.video_request(processor(), prompt)
    frames, metadata = zip(*request["multi_modal_data"]["video"], strict=True)
    again = processor()(
        text=[processor().decode(request["prompt_token_ids"])],
        images=request["multi_modal_data"]["image"],
        videos=list(frames),
        video_metadata=[{k: v for k, v in one.items() if k != "do_sample_frames"} for one in metadata],
        do_sample_frames=False,
        return_tensors="pt",
        **request["mm_processor_kwargs"],
    )
    assert_same(prompt, again)
    (processed,) = sglang.video_request(processor(), messages)["video_data"]
    assert all(torch.equal(processed[name], expected[name]) for name in processed.keys() - {"format"})
    assert len(processed) == 6


@pytest.mark.parametrize(
    "call",
    [
        lambda video: vlk.video_prompt(processor(), "<video>What happens?", video),
        lambda video: vlk.chat_prompt(processor(), user({"video": video}, {"text": "<video>What happens?"})),
    ],
)
def test_a_literal_video_tag_gets_a_warning(call):
    with pytest.warns(UserWarning, match="literal <video>"):
        call(generated_video(2))


def test_an_unknown_key_gets_a_warning():
    with pytest.warns(UserWarning, match="caption does nothing.*nframes"):
        vlk.chat_prompt(processor(), user({"video": generated_video(2), "caption": "A cat"}))


@pytest.mark.parametrize(
    ("messages", "error", "message"),
    [
        ("Hello", TypeError, "one conversation"),
        ([user({"text": "a"})], TypeError, "one conversation"),
        (user({"type": "video"}), ValueError, "one text, image or video"),
        (user({"type": "audio", "audio": "a.wav"}), ValueError, "type audio"),
        (user({"text": "<|video_pad|>"}), ValueError, "0 video parts"),
        (user({"image": "missing.png"}), FileNotFoundError, "missing.png"),
        (user({"video": b"data", "fps": 1, "nframes": 2}), ValueError, "both fps and nframes"),
        (user({"video": b"data", "start": 1}), ValueError, "start would do nothing.*video_start"),
        (user({"video": b"data", "video_start": "0:10"}), ValueError, "video_start must be a number of seconds"),
    ],
)
def test_bad_messages(messages, error, message):
    with pytest.raises(error, match=message):
        vlk.chat_prompt(processor(), messages)


def test_min_pixels_wins_over_the_share_of_a_computed_total(path):
    part = {"video": path, "nframes": 8, "total_pixels": 20_000 / 3}
    for keys, grid in (({}, [4, 2, 2]), ({"min_pixels": 8192}, [4, 2, 8])):
        assert vlk.chat_prompt(processor(), user(part | keys))["video_grid_thw"].tolist() == [grid]


def test_frames_of_two_sizes_need_a_size_that_they_share():
    part = {"video": [Image.new("RGB", size) for size in ((96, 64), (64, 128))]}
    prompt = vlk.chat_prompt(processor(), user(part | {"resized_height": 64, "resized_width": 64}))
    assert prompt["video_grid_thw"].tolist() == [[1, 4, 4]]
    with pytest.raises(ValueError, match=r"frame 1 is 64x128.*resized_height"):
        vlk.chat_prompt(processor(), user(part))
