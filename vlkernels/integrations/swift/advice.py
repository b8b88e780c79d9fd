"""What the plugin has to say about a run's settings."""

import os
from collections.abc import Iterator
from typing import Any

from vlkernels.integrations.swift.groups import Group

_GIB = 2**30
_MANY_ACTIVATIONS = 16 * _GIB
_LONG_PACK_TAILS = 2**16


def is_qwen3_vl(args: Any) -> bool:
    return args.megatron_model_meta is not None and args.megatron_model_meta.model_type == "qwen3_vl"


def reasons_not_to_pack(args: Any, hf_config: Any) -> list[str]:
    """Settings whose result a pack cannot reproduce."""
    if not is_qwen3_vl(args):
        return [f"the model is {args.model_type}, not Qwen3-VL"]
    settings = vars(args) | (args.megatron_extra_kwargs or {})
    flags = [
        "teacher_model",
        "teacher_model_server",
        "_teacher_use_disable_adapter",
        "mtp_num_layers",
        "tp_comm_overlap",
        "defer_embedding_wgrad_compute",
        "use_megatron_fsdp",
        "virtual_pipeline_model_parallel_size",
        "moe_expert_capacity_factor",
        "moe_z_loss_coeff",
        "moe_router_enable_expert_bias",
    ]
    reasons = [f"--{flag.lstrip('_')} is set" for flag in flags if settings.get(flag)]
    if args.router_replay_mode != "disabled":
        reasons.append("--router_replay_mode is set")
    if settings.get("moe_aux_loss_coeff") and args.model_info.is_moe_model:
        if settings.get("moe_router_load_balancing_type") not in (None, "aux_loss"):
            reasons.append("--moe_router_load_balancing_type is not aux_loss")
        if args.recompute_granularity == "selective" and "moe" in args.recompute_modules:
            reasons.append("--recompute_modules has moe while --moe_aux_loss_coeff is set")
        if args.calculate_per_token_loss:
            reasons.append("--calculate_per_token_loss and --moe_aux_loss_coeff are both set")
    rope = hf_config.text_config.rope_parameters["rope_type"]
    return [*reasons, f"rope_type is {rope}"] if "dynamic" in rope or rope == "longrope" else reasons


def summary(args: Any, pack_samples: int, vision_chunk: int) -> str:
    encoders = args.tensor_model_parallel_size * args.context_parallel_size
    return (
        f"vlkernels is on: up to {pack_samples} samples run as one pack and share their prompt; each video is "
        f"decoded once and stays on the host as uint8; frames are encoded {vision_chunk} patches at a time over "
        f"{encoders} ranks; attention is padding-free over {args.context_parallel_size} ranks; and logits are "
        "computed for completion tokens only"
    )


def at_start(args: Any, pack_samples: int) -> Iterator[str]:
    if args.tuner_type != "full" and args.lora_dropout:
        yield (
            f"--lora_dropout is {args.lora_dropout}, and a shared prompt gets one dropout mask for all its "
            "completions; pass --lora_dropout 0 for exactly the stock gradient"
        )
    per_step = args.global_batch_size // args.data_parallel_size
    if per_step < args.num_generations:
        yield (
            f"a step has {per_step} samples on each data-parallel rank, so a group of {args.num_generations} runs "
            f"its prompt more than once; pass --global_batch_size {args.num_generations * args.data_parallel_size}, "
            "or raise --context_parallel_size"
        )
    stages = args.pipeline_model_parallel_size
    if stages > 1 and per_step < 2 * stages * pack_samples:
        yield (
            f"a step has only {-(-per_step // pack_samples)} packs for {stages} pipeline stages, which will mostly "
            "wait for each other; trade --pipeline_model_parallel_size for --context_parallel_size"
        )
    if pack_samples * args.max_completion_length > _LONG_PACK_TAILS * args.context_parallel_size:
        yield (
            f"a pack can hold {pack_samples} completions of {args.max_completion_length} tokens; if that runs out "
            "of memory, raise --context_parallel_size or set VLKERNELS_PACK_SAMPLES lower"
        )


def for_pack(args: Any, config: Any, group: Group) -> Iterator[tuple[str, str]]:
    """Each warning with its topic."""
    has_video = any(clip.grid[0] > 1 for clip in group.pack.clips.clips)
    limits_images = os.environ.get("MAX_PIXELS") or args.max_pixels
    if has_video and limits_images and not os.environ.get("VIDEO_MAX_TOKEN_NUM"):
        yield (
            "pixels",
            "MAX_PIXELS limits images only, and does nothing to video; set VIDEO_MAX_TOKEN_NUM="
            f"{int(limits_images) // 1024} for frames of that size, and FPS_MAX_FRAMES for their number",
        )
    # The first stage holds as many packs as there are stages, so pipelining does not divide this.
    mlp_width = (
        config.moe_router_topk * config.moe_ffn_hidden_size if config.num_moe_experts else config.ffn_hidden_size
    )
    ranks = args.tensor_model_parallel_size * args.context_parallel_size
    values = group.pack.mask.tokens * config.num_layers * (9 * config.hidden_size + 3 * mlp_width) // ranks
    if args.recompute_granularity != "full" and (size := values * config.params_dtype.itemsize) > _MANY_ACTIVATIONS:
        yield (
            "recompute",
            f"with --recompute_granularity {args.recompute_granularity or 'none'}, a pack of "
            f"{group.pack.mask.tokens:,} tokens keeps up to about {size / _GIB:.0f} GiB of activations on each GPU; "
            "pass --recompute_granularity full --recompute_method uniform --recompute_num_layers 1",
        )


def check_engine_length(args: Any, prompt_tokens: int) -> None:
    if prompt_tokens >= args.vllm_max_model_len:
        raise ValueError(
            f"a prompt has {prompt_tokens:,} tokens, but --vllm_max_model_len is {args.vllm_max_model_len}; pass "
            f"--vllm_max_model_len {prompt_tokens + args.max_completion_length} or more, which leaves room for "
            "--max_completion_length, or lower FPS_MAX_FRAMES or VIDEO_MAX_TOKEN_NUM"
        )


def for_prompt_difference(args: Any) -> str:
    """What follows the diagnosis."""
    if args.vllm_mode != "server":
        return ""
    return ". Start `swift rollout` with the trainer's FPS and VIDEO variables, --template and --system"
