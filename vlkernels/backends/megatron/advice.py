"""Megatron's settings that a pack does not support, and those that suit it badly. They go by Megatron's own names."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from vlkernels.memory.checkpoint_levels import OFF
from vlkernels.runtime.checkpoint_policy import environment_budget

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig


_GIB = 2**30
_MANY_ACTIVATIONS = 16 * _GIB
_LONG_PACK_TAILS = 2**16
_MUST_BE_OFF = (
    "mtp_num_layers",
    "tp_comm_overlap",
    "defer_embedding_wgrad_compute",
    "use_megatron_fsdp",
    "virtual_pipeline_model_parallel_size",
    "moe_expert_capacity_factor",
    "moe_router_enable_expert_bias",
    "moe_enable_routing_replay",
    "overlap_moe_expert_parallel_comm",
    "final_logit_softcapping",
    "use_mup",
)


def balances(settings: Mapping[str, object]) -> bool:
    """Tell whether a MoE's balance loss joins the backward pass."""
    is_on = settings.get("moe_router_load_balancing_type") not in (None, "none")
    return bool(is_on and settings.get("num_moe_experts") and settings.get("moe_aux_loss_coeff"))


def has_router_loss(settings: Mapping[str, object]) -> bool:
    """Tell whether a MoE's balance loss or z-loss joins the backward pass. Each micro-batch has its own."""
    return balances(settings) or bool(settings.get("num_moe_experts") and settings.get("moe_z_loss_coeff"))


def reasons_not_to_pack(settings: Mapping[str, Any], prefix: str = "--", joined: bool = False) -> list[str]:
    """List the settings whose result a pack cannot reproduce. `joined` if it stands for several micro-batches."""
    reasons = [f"{prefix}{name} is set" for name in _MUST_BE_OFF if settings.get(name)]
    if (positions := settings.get("position_embedding_type")) not in (None, "rope", "mrope"):
        reasons.append(f"{prefix}position_embedding_type is {positions}")
    if balances(settings):
        if settings["moe_router_load_balancing_type"] != "aux_loss":
            reasons.append(f"{prefix}moe_router_load_balancing_type is not aux_loss")
        if joined and settings["calculate_per_token_loss"]:
            reasons.append(f"{prefix}calculate_per_token_loss and {prefix}moe_aux_loss_coeff are both set")
    is_selective = settings.get("recompute_granularity") == "selective"
    if has_router_loss(settings) and is_selective and "moe" in (settings["recompute_modules"] or ()):
        loss = "moe_aux_loss_coeff" if balances(settings) else "moe_z_loss_coeff"
        reasons.append(f"{prefix}recompute_modules has moe while {prefix}{loss} is set")
    return reasons


def summary(config: "TransformerConfig", pack_samples: int, vision_chunk: int | None) -> str:
    """Say in one line what is on. `vision_chunk` is None without a tower."""
    frames = (
        f"each video is decoded once and stays on the CPU as uint8; frames are encoded {vision_chunk} patches at a "
        f"time over {config.tensor_model_parallel_size * config.context_parallel_size} ranks; "
    )
    return (
        f"vlkernels is on: up to {pack_samples} samples run as one pack and share their prompt; "
        f"{frames if vision_chunk else ''}attention is padding-free over {config.context_parallel_size} ranks; and "
        "logits are computed for completion tokens only"
    )


def for_layout(
    config: "TransformerConfig", per_step: int, replicas: int, group: int, pack_samples: int, longest: int
) -> Iterator[str]:
    """Advise on a step of `per_step` samples on each data-parallel replica, with completions of up to `longest`."""
    if per_step < group:
        yield (
            f"a step has {per_step} samples on each data-parallel rank, so a group of {group} runs its prompt more "
            f"than once; pass --global_batch_size {group * replicas}, or raise --context_parallel_size"
        )
    stages = config.pipeline_model_parallel_size
    if stages > 1 and per_step < 2 * stages * pack_samples:
        yield (
            f"a step has only {-(-per_step // pack_samples)} packs for {stages} pipeline stages, which will mostly "
            "wait for each other; trade --pipeline_model_parallel_size for --context_parallel_size"
        )
    if pack_samples * longest > _LONG_PACK_TAILS * config.context_parallel_size:
        yield (
            f"a pack can hold {pack_samples} completions of {longest} tokens; if that runs out of memory, raise "
            "--context_parallel_size or set VLKERNELS_PACK_SAMPLES lower"
        )


def for_activations(config: "TransformerConfig", tokens: int) -> str | None:
    """Advise on recomputation. The first stage holds a pack for each stage, so a pipeline saves no activations."""
    if environment_budget() != OFF:  # then it sets the recomputation
        return None
    mlp_width = (
        config.moe_router_topk * config.moe_ffn_hidden_size if config.num_moe_experts else config.ffn_hidden_size
    )
    ranks = config.tensor_model_parallel_size * config.context_parallel_size
    values = tokens * config.num_layers * (9 * config.hidden_size + 3 * mlp_width) // ranks
    if config.recompute_granularity == "full" or (size := values * config.params_dtype.itemsize) <= _MANY_ACTIVATIONS:
        return None
    return (
        f"with --recompute_granularity {config.recompute_granularity or 'none'}, a pack of {tokens:,} tokens keeps up "
        f"to about {size / _GIB:.0f} GiB of activations on each GPU; "
        "pass --recompute_granularity full --recompute_method uniform --recompute_num_layers 1"
    )
