"""What the plugin has to say about ms-swift's own settings. Megatron's are in `megatron/advice.py`."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vlkernels.backends.megatron import advice as megatron
from vlkernels.packing.pack import Pack

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from swift.megatron.arguments import MegatronRLHFArguments
    from swift.template import Template
    from transformers import PreTrainedConfig

_TEACHERS = ("teacher_model", "teacher_model_server", "_teacher_use_disable_adapter")


def settings_of(args: "MegatronRLHFArguments") -> dict[str, Any]:
    implied = {
        "num_moe_experts": args.model_info.is_moe_model,
        "moe_router_load_balancing_type": args.moe_router_load_balancing_type or "aux_loss",  # None keeps the default
    }
    return vars(args) | implied | (args.megatron_extra_kwargs or {})


def reasons_not_to_pack(args: "MegatronRLHFArguments", hf_config: "PreTrainedConfig") -> list[str]:
    settings = settings_of(args)
    reasons = [f"--{flag.lstrip('_')} is set" for flag in _TEACHERS if settings.get(flag)]
    reasons += megatron.reasons_not_to_pack(settings, joined=True)
    if args.router_replay_mode != "disabled":
        reasons.append("--router_replay_mode is set")
    rope = hf_config.get_text_config().rope_parameters["rope_type"]
    return [*reasons, f"rope_type is {rope}"] if "dynamic" in rope or rope == "longrope" else reasons


def has_lora_dropout(args: "MegatronRLHFArguments") -> bool:
    """Tell whether any pipeline stage has it, which a stage's own modules cannot show."""
    return bool(args.tuner_type != "full" and args.lora_dropout)


def at_start(args: "MegatronRLHFArguments", config: "TransformerConfig", pack_samples: int) -> Iterator[str]:
    if has_lora_dropout(args):
        yield (
            f"--lora_dropout is {args.lora_dropout}, and a shared prompt gets one dropout mask for all its "
            "completions; pass --lora_dropout 0 for exactly the stock gradient"
        )
    replicas, longest = args.data_parallel_size, args.max_completion_length
    per_step = args.global_batch_size // replicas
    yield from megatron.for_layout(config, per_step, replicas, args.num_generations, pack_samples, longest)


def for_pack(
    args: "MegatronRLHFArguments", config: "TransformerConfig", template: "Template", pack: Pack
) -> Iterator[tuple[str, str]]:
    """Yield each warning with its topic."""
    limits_images = os.environ.get("MAX_PIXELS") or args.max_pixels
    if limits_images and any(clip.grid[0] > 1 for clip in pack.clips.clips) and not os.getenv("VIDEO_MAX_TOKEN_NUM"):
        images = template.processor.image_processor
        tokens = int(limits_images) // (images.patch_size * images.merge_size) ** 2
        yield (
            "pixels",
            "MAX_PIXELS limits images only, and does nothing to video; set VIDEO_MAX_TOKEN_NUM="
            f"{tokens} for frames of that size, and FPS_MAX_FRAMES for their number",
        )
    if message := megatron.for_activations(config, pack.mask.tokens):
        yield "recompute", message


def check_engine_length(args: "MegatronRLHFArguments", prompt_tokens: int) -> None:
    if prompt_tokens >= args.vllm_max_model_len:
        raise ValueError(
            f"a prompt has {prompt_tokens:,} tokens, but --vllm_max_model_len is {args.vllm_max_model_len}; pass "
            f"--vllm_max_model_len {prompt_tokens + args.max_completion_length} or more, which leaves room for "
            "--max_completion_length, or lower FPS_MAX_FRAMES or VIDEO_MAX_TOKEN_NUM"
        )
