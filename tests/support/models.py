"""Small real models, processor outputs, and comparisons with the stock model."""

from functools import cache

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence

import vlkernels as vlk
from tests.support.attention import DEVICE
from vlkernels.backends.transformers.reference import sample_inputs, stock_logprobs
from vlkernels.frameworks.transformers_releases import release
from vlkernels.models.qwen2_5_vl import small as qwen2_5_vl
from vlkernels.models.small import small_model, small_processor
from vlkernels.packing.clips import MEDIA_KEYS

processor = cache(small_processor)
qwen2_5_vl_processor = cache(qwen2_5_vl.small_processor)
tiny_frames = pytest.mark.skipif(release() < (5, 15), reason="before 5.15 the processor refuses a side under 32 pixels")


def new_model(moe=False, device=DEVICE, **options):
    """Equal weights on every call."""
    return small_model(processor(), width=64, experts=4 * moe, **options).to(device)


def new_recurrent_model(moe=False, device=DEVICE, tower=True, **options):
    """A Qwen3.5. Its norms' weights start at 0, where they would hide a mix-up, so they are moved."""
    model = new_model(moe, "cpu", recurrent=True, **options)
    generator = torch.Generator().manual_seed(3)
    for name, weight in model.model.language_model.named_parameters():
        if name.endswith(("norm.weight", "dt_bias")):
            weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    if not tower:
        whole, model = model, transformers.AutoModelForCausalLM.from_config(model.config.text_config)
        model.model, model.lm_head = whole.model.language_model, whole.lm_head
    return model.to(device)


def new_text_model(moe=False, device=DEVICE, **options):
    """A Qwen3 for the same vocabulary."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.125}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 264}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32} if moe else {}
    torch.manual_seed(0)
    config = (transformers.Qwen3MoeConfig if moe else transformers.Qwen3Config)(**sizes, **options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device)


def with_random_biases(model):
    """Biases start at 0 and norms' weights at 1, where they would hide a mix-up."""
    generator = torch.Generator().manual_seed(3)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return model


def new_qwen2_model(device=DEVICE, **options):
    """A Qwen2.5 for the same vocabulary."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.125}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 264}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen2Config(**sizes | options))
    return with_random_biases(model).to(device)


def new_qwen2_5_vl_model(device=DEVICE, **options):
    return with_random_biases(qwen2_5_vl.small_model(qwen2_5_vl_processor(), width=64, **options)).to(device)


def with_lora(model, targets=r".*language_model.*\.(q|k|v|o)_proj", r=4, **options):
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(r=r, target_modules=targets, init_lora_weights=False, **options))


def noise(*shape, seed=0):
    return torch.randint(0, 256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def video(frames=6, height=64, width=96, seed=0):
    return noise(frames, 3, height, width, seed=seed)


def image(height=96, width=64, seed=0):
    return noise(3, height, width, seed=seed)


def prompt(*media, text="What happens?", using=None, fps=2.0):
    """The processor's output for these videos and images, in this order, and then the text."""
    using = using or processor()
    videos, images = [m for m in media if m.ndim == 4], [m for m in media if m.ndim == 3]
    content = [{"type": "video" if m.ndim == 4 else "image"} for m in media] + [{"type": "text", "text": text}]
    chat = using.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = {"images": images} if images else {}
    if videos:
        metadata = [{"total_num_frames": len(v), "fps": fps, "frames_indices": list(range(len(v)))} for v in videos]
        inputs |= {"videos": videos, "video_metadata": metadata, "do_sample_frames": False}
    output = using(text=[chat], return_tensors="pt", **inputs)
    return {name: value for name, value in output.items() if isinstance(value, torch.Tensor)}


def completions(*lengths, seed=0):
    return [noise(length, seed=1000 * seed + index).long() for index, length in enumerate(lengths)]


@cache
def mixed_groups():
    """Videos of different lengths, two of one size, one video under two questions, an image, and text alone."""
    prompts = [
        prompt(video()),
        prompt(video(seed=1)),
        prompt(image(), video(), text="And with the picture?"),
        prompt(text="No pixels here."),
        prompt(video(3, 96, 64)),
    ]
    return prompts, [completions(*lengths, seed=i) for i, lengths in enumerate([(5, 9, 1), (4,), (3, 6), (7, 2), (2,)])]


def padded_batch(prompts, groups, side="right", device=DEVICE):
    rows = [sample_inputs(p, completion) for p, group in zip(prompts, groups, strict=True) for completion in group]
    batch = {
        key: pad_sequence([row[key][0] for row in rows], batch_first=True, padding_side=side)
        for key in ("input_ids", "attention_mask", "mm_token_type_ids")
    }
    batch |= {key: torch.cat(parts) for key in MEDIA_KEYS if (parts := [row[key] for row in rows if key in row])}
    return {key: value.to(device) for key, value in batch.items()}


def stock_group_logprobs(model, prompts, groups, temperature=1.0):
    rows = [stock_logprobs(model, p, c, temperature) for p, group in zip(prompts, groups, strict=True) for c in group]
    return pad_sequence(rows, batch_first=True)


def weighted_sum(values):
    """A loss that weighs every element differently, the same way each time."""
    weights = torch.randn(values.shape, generator=torch.Generator().manual_seed(7))
    return (values * weights.to(values.device)).sum()


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def values_and_gradients(model, values):
    model.zero_grad()
    weighted_sum(values).backward()
    return {"values": values.detach(), **gradients(model)}


def mean_over_ranks(results):
    """As DDP reduces them. A gradient that a rank lacks, such as an idle expert's, counts as zero."""
    return {name: sum(one.get(name, 0) for one in results) / len(results) for name in set().union(*results)}


def assert_same(actual, expected, tolerance=1e-4):
    """Every tensor, relative to its own largest value."""
    assert actual.keys() == expected.keys()
    for name, want in expected.items():
        assert actual[name].shape == want.shape, name
        error = (actual[name].to(want.device) - want).abs().max()
        assert error <= tolerance * want.abs().max(), f"{name}: {error} against {want.abs().max()}"


def record_rows(module):
    """A list that gets the number of rows of each call of the module."""
    seen = []
    module.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:-1].numel()))
    return seen


def assert_bfloat16_within_twice_stocks_error(model, prompts, groups, autocast, **options):
    """Log-probs and every gradient, against the stock model in float64 on the same rounded weights."""
    exact = values_and_gradients(model, stock_group_logprobs(model.bfloat16().double(), prompts, groups))
    model.to(torch.float32 if autocast else torch.bfloat16)

    def errors(score):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            logprobs = score(model, prompts, groups)
        return {name: (value - exact[name]).norm() for name, value in values_and_gradients(model, logprobs).items()}

    stock = errors(stock_group_logprobs)
    vlk.patch(model, **options)
    assert [name for name, error in errors(vlk.completion_logprobs).items() if not error <= 2 * stock[name]] == []
