"""Small checkpoints of the families beside Qwen3-VL, and one group for each, for the tests on Megatron."""

import re

import torch
import transformers

from vlkernels.backends.transformers.reference import stock_logprobs
from vlkernels.models.qwen2_5_vl import small as qwen2_5_vl
from vlkernels.models.small import small_model, small_processor

# Megatron wants the recurrent heads to divide by TP x CP. The sizes differ, so that a mix-up of rows shows.
_RECURRENT = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 8, "vocab_size": 384}
_RECURRENT["partial_rotary_factor"] = 0.5  # mcore-bridge reads it here, and Transformers in `rope_parameters`
_EXPERTS = {"experts": 4, "moe_intermediate_size": 48}
COMPLETIONS = [torch.arange(length) * 7 + first for first, length in enumerate((5, 1, 9, 3))]


def _qwen3_5(tower=True, **options):
    model = small_model(small_processor(), 64, recurrent=True, **_RECURRENT | options)
    model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = False
    if tower:
        return model
    text = transformers.AutoModelForCausalLM.from_config(model.config.text_config)
    text.model, text.lm_head = model.model.language_model, model.lm_head
    return text


def _qwen2_5():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.125}
    config = transformers.Qwen2Config(**sizes, num_attention_heads=4, num_key_value_heads=2, vocab_size=384)
    return transformers.AutoModelForCausalLM.from_config(config)


def _qwen2_5_vl():
    model = qwen2_5_vl.small_model(qwen2_5_vl.small_processor(), 64, vocab_size=384)
    model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = False
    return model


_MODELS = {
    "qwen3.5": _qwen3_5,
    "qwen3.5-moe": lambda: _qwen3_5(**_EXPERTS),
    "qwen3.5-text": lambda: _qwen3_5(tower=False),
    "qwen2.5": _qwen2_5,
    "qwen2.5-vl": _qwen2_5_vl,
}


def save_family(folder, name):
    """Norms and biases start at values that would hide a mix-up, so they are moved."""
    torch.manual_seed(0)
    model = _MODELS[name]()
    for key, weight in model.named_parameters():
        if key.endswith(("norm.weight", "bias")):
            weight.data += 0.2 * torch.randn(weight.shape)
    model.save_pretrained(folder / name, save_original_format="moe" not in name)  # experts as they were published
    (qwen2_5_vl.small_processor if name == "qwen2.5-vl" else small_processor)().save_pretrained(folder / name)
    return folder / name


def by_module_name(weights):
    """Qwen2.5-VL's checkpoint has older names than its modules."""
    if not any(name.startswith("visual.") for name in weights):
        return weights
    prefixes = {"model": "model.language_model", "visual": "model.visual", "lm_head": "lm_head"}
    return {re.sub(r"^\w+", lambda top: prefixes[top[0]], name): value for name, value in weights.items()}


def prompt_for(config):
    """Three frame pairs, or text alone."""
    if not hasattr(config, "vision_config"):
        return {"input_ids": torch.arange(100, 143)[None]}
    has_clock = hasattr(config.vision_config, "tokens_per_second")
    runs = [18] if has_clock else [6] * 3  # of placeholders
    start, end = config.vision_start_token_id, config.vision_end_token_id
    ids = torch.tensor([[*(token for run in runs for token in (5, start, *[config.video_token_id] * run, end)), 7, 8]])
    pixels = torch.randn(3 * 24, 6 * config.vision_config.patch_size**2, generator=torch.Generator().manual_seed(0))
    media = {"pixel_values_videos": pixels, "video_grid_thw": torch.tensor([[3, 4, 6]])}
    media |= {"second_per_grid_ts": torch.tensor([2.0])} if has_clock else {}
    return {"input_ids": ids, "mm_token_type_ids": 2 * (ids == config.video_token_id), **media}


def weighted_sum(logprobs):
    return (logprobs * torch.randn(logprobs.shape, generator=torch.Generator().manual_seed(0))).sum()


def run_stock(stock, prompt):
    """Return Transformers' log-probs for the group, one sample at a time, and leave `weighted_sum`'s gradients."""
    rows = [stock_logprobs(stock, prompt, completion).flatten() for completion in COMPLETIONS]
    logprobs = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    weighted_sum(logprobs).backward()
    return logprobs.detach()
