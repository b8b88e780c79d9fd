"""Text-only Qwen3 with the sizes of the small Qwen3-VL's decoder."""

import torch
import transformers

from vlkernels.models.small import small_model, small_processor

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim")


def small_text_model(experts=0, **options):
    decoder = small_model(small_processor(), 64).config.text_config
    settings = {name: getattr(decoder, name) for name in (*_SIZES, "num_key_value_heads", "initializer_range")}
    if experts:
        settings |= {"num_experts": experts, "num_experts_per_tok": 2}
    config = (transformers.Qwen3MoeConfig if experts else transformers.Qwen3Config)(**settings | options)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
