"""`pack_frames` and `video_prompt` against the stock processor, bit for bit."""

import copy
import pickle

import pytest
import torch

import vlkernels as vlk
from tests.support.attention import DEVICE
from tests.support.models import (
    assert_same,
    completions,
    new_model,
    processor,
    qwen2_5_vl_processor,
    record_rows,
    stock_group_logprobs,
    tiny_frames,
    values_and_gradients,
)
from tests.support.models import video as random_frames
from vlkernels.data.chat_parts import chat_text
from vlkernels.data.video.video import Video, describe
from vlkernels.doctor.measure import peak_bytes
from vlkernels.models.small import small_processor
from vlkernels.native import libraries


def stock_rows(frames, **options):
    output = processor().video_processor(videos=[frames], do_sample_frames=False, do_resize=False, **options)
    return output["pixel_values_videos"]


@pytest.fixture(params=["native", "pytorch"])
def implementation(request, monkeypatch):
    if request.param == "pytorch":
        monkeypatch.setattr(libraries, "library_for", lambda _: None)
    else:
        assert libraries.library_for(DEVICE), "csrc is not built; install a C++ compiler and run pip install -e ."


@pytest.mark.parametrize("dtype", libraries.DTYPES)
@pytest.mark.parametrize("shape", [(1, 32, 32), (4, 64, 96), (5, 416, 480)])
def test_same_bits_as_the_processor(shape, dtype, implementation, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    frames = random_frames(*shape)
    assert torch.equal(vlk.pack_frames(frames.to(DEVICE), dtype).cpu(), stock_rows(frames).to(dtype))


@pytest.mark.parametrize("dtype", libraries.DTYPES)
@pytest.mark.parametrize("shape", [(1, 28, 28), (5, 420, 476)])
def test_patches_of_14_pixels(shape, dtype, implementation, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    frames, stock = random_frames(*shape), qwen2_5_vl_processor().video_processor
    rows = vlk.pack_frames(frames.to(DEVICE), dtype, mean=stock.image_mean, std=stock.image_std, patch_size=14)
    assert torch.equal(rows.cpu(), stock([frames], do_resize=False)["pixel_values_videos"].to(dtype))
    with pytest.raises(ValueError, match="patch_size must be 14 or 16, got 7"):
        vlk.pack_frames(frames, patch_size=7)


@pytest.mark.parametrize("dtype", libraries.DTYPES)
@pytest.mark.parametrize("std", [(0.2686, 0.2613, 0.2758), (3e4, 1.0, 3e-6)])  # the last under- and overflows fp16
def test_other_normalisations(std, dtype, implementation):
    frames, mean = random_frames(), (0.4815, 0.4578, 0.4082)
    rows = vlk.pack_frames(frames.to(DEVICE), dtype, mean=mean, std=std)
    assert torch.equal(rows.cpu(), stock_rows(frames, image_mean=mean, image_std=std).to(dtype))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[::2, :, 3:35, 7:71],
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[:1, :1].expand(3, 3, -1, -1),
    ],
)
def test_strided_frames(view, implementation):
    frames = view(random_frames().to(DEVICE))
    assert torch.equal(vlk.pack_frames(frames).cpu(), stock_rows(frames.cpu().contiguous()).bfloat16())


def test_no_frames_and_fullgraph():
    assert vlk.pack_frames(random_frames(0)).shape == (0, 1536)
    compiled = torch.compile(vlk.pack_frames, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(random_frames()), vlk.pack_frames(random_frames()))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"frames": random_frames().float()}, TypeError, "uint8.*float32"),
        ({"frames": random_frames().permute(0, 2, 3, 1)}, ValueError, "channels second"),
        ({"frames": random_frames(2, 48, 64)}, ValueError, "64x48.*multiples of 32"),
        ({"frames": random_frames(1).expand(10**6, -1, -1, -1)}, ValueError, "limit"),
        ({"dtype": torch.int8}, TypeError, "int8"),
        ({"std": 0}, ValueError, "positive"),
        ({"mean": [0.5, 0.5]}, ValueError, "one or three"),
    ],
)
def test_bad_frames(arguments, error, message):
    with pytest.raises(error, match=message):
        vlk.pack_frames(**{"frames": random_frames()} | arguments)


def clip(*shape, seed=0, max_pixels=None):
    frames = random_frames(*shape, seed=seed)
    numbers = list(range(0, 7 * len(frames), 7))
    times = [number / 10 for number in numbers]
    return Video(frames, times, describe(frames, numbers, times, 7 * len(frames), 10.0), max_pixels)


def stock_prompt(video, using=None):
    using = using or processor()
    return using(text=[chat_text(using, "Why?")], return_tensors="pt", **video.processor_inputs())


@pytest.mark.parametrize(
    "shape", [(6, 64, 96), (1, 64, 64), (19, 75, 130), pytest.param((3, 20, 20), marks=tiny_frames)]
)
@pytest.mark.parametrize("templated", [False, True])
def test_video_prompt_is_the_processors(shape, templated):
    video = clip(*shape)
    ours = vlk.video_prompt(processor(), chat_text(processor(), "Why?") if templated else "Why?", video)
    assert ours["pixel_values_videos"].dtype == torch.uint8
    for name, expected in stock_prompt(video).items():
        assert name == "video_metadata" or torch.equal(ours[name].to(expected.dtype), expected), name


def test_video_prompt_copies_no_pixels():
    video = clip(60, 256, 256)
    assert (
        peak_bytes(lambda: vlk.video_prompt(processor(), "Why?", video), torch.device("cpu")) < video.frames.nbytes / 10
    )


def test_the_processors_budget_is_followed_with_a_warning_or_set_aside():
    tight, video = small_processor(), clip(8, 128, 128, max_pixels=128 * 128)
    tight.video_processor.size["longest_edge"] = 8 * 64 * 64
    with pytest.warns(UserWarning, match="128x128 to 64x64.*keep_size"):
        assert vlk.video_prompt(tight, "Why?", video)["video_grid_thw"].tolist() == [[4, 4, 4]]
    assert vlk.video_prompt(tight, "Why?", video, keep_size=True)["video_grid_thw"].tolist() == [[4, 8, 8]]


@pytest.mark.parametrize(
    "carry",
    [lambda p: p, copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p)), lambda p: p.to(DEVICE)],
)
def test_video_prompts_train_like_stock_ones(carry):
    own = small_processor()
    own.video_processor.image_mean = (0.3, 0.5, 0.6)
    model, videos, groups = new_model(), [clip(5), clip(5, seed=1), clip(5)], [completions(3, 2)] * 3
    expected = values_and_gradients(model, stock_group_logprobs(model, [stock_prompt(v, own) for v in videos], groups))
    prompts = [carry(vlk.video_prompt(own, "Why?", video)) for video in videos]
    assert_same(values_and_gradients(model, stock_group_logprobs(model, prompts, groups)), expected, tolerance=1e-6)
    patches = record_rows(vlk.patch(model, vision_chunk=48).model.visual.patch_embed)
    logprobs = vlk.completion_logprobs(model, prompts, groups)
    assert patches == [48, 48, 48]
    assert_same(values_and_gradients(model, logprobs), expected)


def test_generate_from_a_video_prompt():
    model, options = new_model().eval(), {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    stock = stock_prompt(clip())
    stock.pop("video_metadata", None)
    expected = model.generate(**stock.to(DEVICE), **options)
    prompt = vlk.video_prompt(processor(), "Why?", clip()).to(DEVICE)
    assert torch.equal(vlk.patch(model).generate(**prompt, **options), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"text": "<|video_pad|><|video_pad|>"}, ValueError, "holds 2"),
        ({"text": "<|im_start|>user\nNo video"}, ValueError, "holds 0"),
        ({"text": ["Why?"]}, TypeError, "one string"),
        ({"video": random_frames()}, TypeError, "load_video"),
        ({"processor": None}, TypeError, "processor or tokenizer"),
    ],
)
def test_bad_video_prompt(arguments, error, message):
    with pytest.raises(error, match=message):
        vlk.video_prompt(**{"processor": processor(), "text": "Why?", "video": clip()} | arguments)
