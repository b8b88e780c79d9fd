"""The options of TRL that the packed path does not support."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING

from vlkernels.training.accumulation import unsupported_deepspeed

if TYPE_CHECKING:
    from accelerate import Accelerator
    from trl import GRPOConfig

_WITH_VLLM = "leave it out, or set use_vllm=True"
_SAMPLING = (
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "max_new_tokens",
    "eos_token_id",
)
_WITHOUT_EFFECT = ("pad_token_id", "bos_token_id", "use_cache")  # on which tokens are sampled


def check_options(args: GRPOConfig, given: Mapping[str, object]) -> None:
    """Raise one error that names them all. `given` holds the trainer's own arguments."""
    has_tools = bool(given.get("tools") or given.get("environment_factory"))
    own_sampler = not args.use_vllm and (given.get("rollout_func") is None or has_tools)
    candidates = args.use_vllm and args.vllm_importance_sampling_correction
    uncorrected = "TRL would normalise over vLLM's candidates; set vllm_importance_sampling_correction=False"
    structured = args.vllm_structured_outputs_regex or "structured_outputs" in (args.generation_kwargs or {})
    unknown = [key for key in args.generation_kwargs or {} if key not in (*_SAMPLING, *_WITHOUT_EFFECT)]
    one_each = "start one for each with torchrun --nproc-per-node, or choose one with CUDA_VISIBLE_DEVICES"
    deepspeed = args.deepspeed_plugin.deepspeed_config if args.deepspeed_plugin else {}
    layout = args.parallelism_config
    options = [
        (f"{args.n_gpu} GPUs in one process", args.n_gpu > 1, one_each),
        (f"generation_kwargs with {', '.join(unknown)}", own_sampler and unknown, f"it takes {', '.join(_SAMPLING)}"),
        ("cache_implementation", own_sampler and args.cache_implementation, "a group has its own cache; leave it out"),
        ("use_transformers_continuous_batching", args.use_transformers_continuous_batching, _WITH_VLLM),
        ("max_completion_length=None", own_sampler and args.max_completion_length is None, "give a number"),
        ("top_k with use_vllm", candidates and args.top_k > 0, uncorrected),
        ("structured outputs with use_vllm", candidates and structured, uncorrected),
        ("cast_lm_head_to_fp32", args.cast_lm_head_to_fp32, "leave it out; the softmax is in float32 anyway"),
        ("neftune_noise_alpha", args.neftune_noise_alpha, "its noise depends on the batch's shape; leave it out"),
        ("optim=lomo or adalomo", "lomo" in args.optim, "it steps in each backward pass; choose another"),
        *((name, True, fix) for name, fix in unsupported_deepspeed(deepspeed)),
        ("parallelism_config.tp_size", layout is not None and layout.tp_enabled, "use cp_size and FSDP2"),
    ]
    if refused := [f"\n  {name}: {fix}" for name, is_set, fix in options if is_set]:
        raise ValueError(f"vlkernels' GRPOTrainer does not support these options:{''.join(refused)}")


def check_prompts_per_video(count: int, args: GRPOConfig, cp_size: int, dataset: object) -> None:
    """A video runs once for the rows that one context-parallel group has of it in a generation."""
    if count == 1:
        return
    if not isinstance(dataset, Sized):
        raise ValueError("prompts_per_video needs a dataset whose rows can be drawn in any order; do not stream it")
    rows = args.per_device_train_batch_size * args.steps_per_generation * cp_size
    if rows % (wanted := count * args.num_generations):
        raise ValueError(
            f"prompts_per_video={count} needs per_device_train_batch_size x steps_per_generation x cp_size to be a "
            f"multiple of {wanted}, that many times num_generations, but it is {rows}; raise "
            "gradient_accumulation_steps, which steps_per_generation follows"
        )


def check_accelerator(accelerator: Accelerator) -> None:
    """Refuse what a launcher's configuration sets, which shows only once the accelerator is there."""
    if accelerator.distributed_type == "FSDP" and not accelerator.is_fsdp2:
        raise ValueError(
            "vlkernels' GRPOTrainer does not support fsdp_version 1; set it to 2 in fsdp_config or Accelerate's config"
        )
