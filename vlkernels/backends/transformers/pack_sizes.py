"""The bytes that a pack needs on a Transformers model, and the checkpoints that keep it within its budget."""

import torch
from torch import nn

from vlkernels.backends.transformers.protocol import Parts
from vlkernels.backends.transformers.replacement import PatchSettings
from vlkernels.backends.transformers.wrappers import autocast_dtype, compute_device, fsdp_dtypes, gathers_per_call
from vlkernels.memory.checkpoint_levels import PackBytes
from vlkernels.memory.footprint import PackFootprint, RankSetup, gathered_bytes
from vlkernels.ops.choice import uses_kernel
from vlkernels.runtime.checkpoint_policy import Budget, CheckpointPolicy, may_choose
from vlkernels.runtime.job import Job
from vlkernels.runtime.tower import is_trained


def checkpoint_policy_for(job: Job, model: nn.Module, parts: Parts, settings: PatchSettings) -> CheckpointPolicy:
    if not may_choose() or (budget := budget_of(parts, settings)) is None:
        return CheckpointPolicy()
    request = job.request
    wants_logprobs = request.targets is not None
    returned_logits = 0 if wants_logprobs else request.rows.size
    sizing = sizing_of(model, parts, settings, request.router_logits)
    sizes = sizing.of(len(job.shard.rows), job.selection.count + returned_logits, wants_logprobs)
    return policy_within(budget, sizes, parts, settings)


def policy_within(budget: Budget, sizes: PackBytes, parts: Parts, settings: PatchSettings) -> CheckpointPolicy:
    # What a generic tower keeps for its own backward pass is not known, so the decoder leaves it all the room it can.
    has_unknown = not parts.has_chunked_tower and parts.tower is not None and is_trained(parts.tower)
    min_level = len(sizes.layers) if parts.checkpoint_wrappers or has_unknown else 0
    return CheckpointPolicy(sizes, budget.level_for(sizes, settings.offload, min_level), settings.offload)


def max_tokens(model: nn.Module, parts: Parts, settings: PatchSettings) -> int | None:
    """Return the most tokens of a pack within this rank's activation budget, or None if there is no budget."""
    if (budget := budget_of(parts, settings)) is None:
        return None
    return settings.cp_size * budget.max_tokens(sizing_of(model, parts, settings, router_logits=False))


def budget_of(parts: Parts, settings: PatchSettings) -> Budget | None:
    return Budget.of(settings.activation_budget, next(parts.decoder.parameters()), compute_device(parts.decoder))


def sizing_of(model: nn.Module, parts: Parts, settings: PatchSettings, router_logits: bool) -> PackFootprint:
    dtype = next(iter(fsdp_dtypes(model)), next(parts.decoder.parameters()).dtype)
    device = compute_device(parts.decoder)
    narrow_dtype = autocast_dtype(device) if dtype == torch.float32 else None
    setup = RankSetup(
        element=(narrow_dtype or dtype).itemsize,
        fused=False,
        tiled=False,
        ranks=settings.cp_size,
        checkpoints=max(1, parts.checkpoint_wrappers),
        autocast=narrow_dtype is not None,
    )
    cached_casts, head_casts = _autocast_bytes(model, parts, setup.element) if setup.autocast else (0, 0)
    fixed = max(_gradient_bytes(model), cached_casts)  # autocast empties its cache before backward needs the room
    if gathers_per_call(model):
        fixed += _gathered_bytes(parts, dtype.itemsize)
    common = PackFootprint([], setup, fixed, 0, parts.config.vocab_size, fused_head=False, head_casts=head_casts)
    has_kernels = uses_kernel("rms_norm", settings.backend, torch.empty(0, dtype=dtype, device=device))
    return parts.sizing(common, settings, dtype, has_kernels, router_logits)


def _gradient_bytes(model: nn.Module) -> int:
    """Count the gradients that backward has yet to allocate. The layers' casts cover an MLP's sums over its tiles."""
    missing = (p for p in model.parameters() if p.requires_grad and p.grad is None)
    return sum(getattr(p, "_local_tensor", p).nbytes for p in missing)


def _autocast_bytes(model: nn.Module, parts: Parts, element: int) -> tuple[int, int]:
    """Return the bytes of the casts that autocast caches, and those that the head's cast needs while it runs.

    It caches a cast of every trained weight but the embedding. A trained head's gradient is cast back to fp32.
    """
    table = parts.embedding.weight
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad and p is not table)
    return element * trained, table.numel() * (element + torch.float32.itemsize * is_trained(parts.head))


def _gathered_bytes(parts: Parts, element: int) -> int:
    """Count the weights that FSDP holds gathered at once."""
    layer = max(sum(p.numel() for p in layer.parameters()) for layer in parts.layers)
    table = parts.config.vocab_size * parts.config.hidden_size
    return gathered_bytes(layer, table, element, is_trained(parts.embedding))
