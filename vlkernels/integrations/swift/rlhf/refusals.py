"""The flags of `swift rlhf` that the plugin does not support."""

import os
from typing import TYPE_CHECKING

from vlkernels.training.accumulation import unsupported_deepspeed

if TYPE_CHECKING:
    from swift.arguments import RLHFArguments

_WEIGHT_TUNERS = ("full", "lora", "lora_llm", "vera", "boft", "fourierft", "bone")  # these treat all tokens alike
_STOCK = "leave it out, or run without the plugin"


def check_flags(args: "RLHFArguments") -> None:
    """Raise one error that names every unsupported flag, and what to pass instead."""
    # `accelerate launch` sets these in place of ms-swift's flags.
    is_fsdp = args.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    deepspeed = args.deepspeed or {"zero_optimization": {"stage": int(os.getenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", 0))}}
    zero_3 = "pass --deepspeed zero2, or replace the flag with --fsdp fsdp2 --gradient_checkpointing false"
    flags = [
        *((name, True, zero_3 if "ZeRO-3" in name else fix) for name, fix in unsupported_deepspeed(deepspeed)),
        ("FSDP1", is_fsdp and os.environ.get("FSDP_VERSION") != "2", "pass --fsdp fsdp2, or set fsdp_version to 2"),
        (
            "--sequence_parallel_size",
            args.sequence_parallel_size > 1,
            "leave it out, since a group takes about one sample's memory, or use `megatron rlhf` with "
            "--context_parallel_size",
        ),
        ("--use_liger_kernel", args.use_liger_kernel, "leave it out; the log-probs are computed in chunks anyway"),
        ("--teacher_model", args.teacher_model or getattr(args, "_teacher_use_disable_adapter", False), _STOCK),
        ("--teacher_model_server", args.teacher_model_server, _STOCK),
        ("--chord_sft_dataset", args.chord_sft_dataset, _STOCK),
        ("--neftune_noise_alpha", args.neftune_noise_alpha, _STOCK),
        ("--optim lomo or adalomo", "lomo" in args.optim, "it steps in each backward pass; choose another"),
        (f"--tuner_type {args.tuner_type}", args.tuner_type not in _WEIGHT_TUNERS, f"use {', '.join(_WEIGHT_TUNERS)}"),
        ("--tuner_backend unsloth", args.tuner_backend == "unsloth", _STOCK),
        ("--use_ray", args.use_ray, _STOCK),
    ]
    if refused := [f"\n  {name}: {fix}" for name, is_set, fix in flags if is_set]:
        raise ValueError(f"vlkernels does not support these settings of `swift rlhf`:{''.join(refused)}")
