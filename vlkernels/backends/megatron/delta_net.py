"""A layer's gated delta net over a pack, on the weights of the module that Megatron or a trainer has built.

A tensor-parallel rank has some of the heads, and `runtime.recurrence` spreads those over the context-parallel ranks.
A pack's layer is recomputed whole or not at all: selective recompute of `gdn` or `gdn_norm_out` has no effect on it.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vlkernels.packing.architecture import DeltaNet
from vlkernels.runtime.job import Job
from vlkernels.runtime.recurrence import DeltaInputs, delta_inputs

if TYPE_CHECKING:
    from megatron.core.ssm.gated_delta_net import GatedDeltaNet
    from megatron.core.transformer import MegatronModule

# Takes the module, a job and [held, 1, width] to the layer's output of that shape, and its bias.
PackForward = Callable[[Any, Job, Tensor], tuple[Tensor, Tensor | None]]
# Takes the module and [held, 1, width] to the recurrence's inputs and the output's gate, [tokens, ...].
Projection = Callable[["GatedDeltaNet", Tensor], tuple[DeltaInputs, Tensor]]


def install_delta_net(module: "MegatronModule", sizes: DeltaNet, forward: PackForward) -> None:
    """Make a layer's `self_attention` run packs through `forward`. `sizes` are those of this rank's heads."""
    module.vlk_delta_net, module.forward = sizes, partial(_forward, module, forward)


def delta_net_of(module: nn.Module) -> DeltaNet | None:
    """Return the sizes that `install_delta_net` was given for this module, if it was."""
    return vars(module).get("vlk_delta_net")


def is_megatrons_delta_net(module: nn.Module) -> bool:
    """Tell whether this is Megatron's `GatedDeltaNet` or extends it. Its sibling variants have other rules."""
    kinds = type(module).__mro__
    return any(kind.__name__ == "GatedDeltaNet" and kind.__module__.startswith("megatron.") for kind in kinds)


def adopt_delta_net(module: "GatedDeltaNet", project: Projection) -> None:
    """Make Megatron's `GatedDeltaNet` run packs. `project` knows the order of its weights' rows."""
    if module.conv_bias or not module.use_qk_l2norm or module.activation not in ("silu", "swish"):
        raise ValueError(
            "a pack's gated delta net needs SiLU, unit queries and keys, and a convolution without bias; this one has "
            f"activation={module.activation!r}, use_qk_l2norm={module.use_qk_l2norm} and conv_bias={module.conv_bias}, "
            "so train it without vlkernels"
        )
    heads = module.num_key_heads // module.tp_size, module.num_value_heads // module.tp_size
    sizes = DeltaNet(*heads, module.key_head_dim, module.value_head_dim, module.conv_kernel_dim)
    install_delta_net(module, sizes, partial(_run, project))
    _sum_norm_gradient(module)


def project_by_kind(module: "GatedDeltaNet", hidden: Tensor) -> tuple[DeltaInputs, Tensor]:
    """Project in Megatron's order: all queries, all keys, all values, and then the gate, beta and the decay."""
    net: DeltaNet = module.vlk_delta_net
    widths = [module.conv1d.weight.shape[0], net.value_heads * net.value_dim, net.value_heads, net.value_heads]
    qkv, gate, b, a = module.in_proj(hidden)[0].squeeze(1).split(widths, dim=1)
    return delta_inputs(module, qkv.contiguous(), a, b), gate


def project_by_key_head(module: "GatedDeltaNet", hidden: Tensor) -> tuple[DeltaInputs, Tensor]:
    """Project in mcore-bridge's order, in which each key head has all of its own rows together."""
    net: DeltaNet = module.vlk_delta_net
    heads = net.value_heads // net.key_heads  # for each key head
    qkv_widths = [net.key_dim, net.key_dim, heads * net.value_dim]

    def by_kind(rows: Tensor, widths: list[int]) -> list[Tensor]:
        return [part.flatten(1) for part in rows.unflatten(1, (net.key_heads, -1)).split(widths, dim=2)]

    if module.config.linear_decoupled_in_proj:
        *qkv, gate = by_kind(module.in_proj_qkvz(hidden)[0].squeeze(1), [*qkv_widths, qkv_widths[2]])
        with _without_fp8() if module.config.fp8_param else nullcontext():
            b, a = by_kind(module.in_proj_ba(hidden)[0].squeeze(1), [heads, heads])
    else:
        *qkv, gate, b, a = by_kind(module.in_proj(hidden)[0].squeeze(1), [*qkv_widths, qkv_widths[2], heads, heads])
    inputs = delta_inputs(module, torch.cat(qkv, dim=1), a, b)
    weight = torch.cat(by_kind(inputs.weight.T, qkv_widths), dim=1).T.contiguous()
    return inputs._replace(weight=weight), gate


def _forward(module: nn.Module, forward: PackForward, hidden_states: Tensor, *args: object, **kwargs: object) -> Any:
    if (job := getattr(kwargs.get("packed_seq_params"), "vlk_job", None)) is None:
        return type(module).forward(module, hidden_states, *args, **kwargs)
    return forward(module, job, hidden_states)


def _run(project: Projection, module: "GatedDeltaNet", job: Job, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
    inputs, gate = project(module, hidden)  # under SP the projection gathers the ranks' tokens
    out = job.recur(inputs, module.layer_number - 1)[None]  # [1, tokens, value heads, value dim]
    gated = module._apply_gated_norm(out.contiguous(), gate.reshape(out.shape).contiguous())
    return module.out_proj(gated.reshape(len(gate), 1, -1))


def _sum_norm_gradient(module: "GatedDeltaNet") -> None:
    """Sum the gradient of the norm, which all heads share, over TP. Before 0.21, Megatron does so only under SP."""
    weight, group = module.out_norm.weight, module.pg_collection.tp
    is_summed = module.config.sequence_parallel or getattr(weight, "sum_gradients_across_tp_domain", False)

    def summed(gradient: Tensor) -> Tensor:
        dist.all_reduce(total := gradient.clone(memory_format=torch.contiguous_format), group=group)
        return total

    if group.size() > 1 and weight.requires_grad and not is_summed:
        weight.register_hook(summed)


def _without_fp8() -> Any:
    from transformer_engine.pytorch import fp8_autocast

    return fp8_autocast(enabled=False)
