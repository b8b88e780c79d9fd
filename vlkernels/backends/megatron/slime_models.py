"""The models that slime builds without Megatron-Bridge: a `GPTModel` from any `--spec`, alone or beside a tower."""

from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor, nn

from vlkernels.backends.megatron.delta_net import install_delta_net
from vlkernels.backends.megatron.layers import adopt_layers
from vlkernels.backends.megatron.runner import Runner
from vlkernels.backends.megatron.whole_tower import WholeTowerRunner
from vlkernels.frameworks.hooks import SLIME_DELTA_NET_LAYER, SLIME_VISION_MODEL
from vlkernels.models import architecture_of
from vlkernels.packing.architecture import Architecture, DeltaNet, Vocabulary
from vlkernels.runtime.job import Job
from vlkernels.runtime.recurrence import delta_inputs

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import MegatronModule
    from transformers import PreTrainedConfig


def adopt_native(model: "MegatronModule", hf_config: "PreTrainedConfig", chunk: int) -> None:
    """Make a model that slime has built run packs. It is bare, and `hf_config` is that of `--hf-checkpoint`.

    The rows that pad the vocabulary keep their probability, since slime's softmax has them.
    """
    from megatron.core.models.gpt import GPTModel

    has_tower = _path_of(model) == SLIME_VISION_MODEL
    if not has_tower and type(model).forward is not GPTModel.forward:
        raise TypeError(
            f"a pack runs on Megatron's GPTModel or on {SLIME_VISION_MODEL}, but slime has built a "
            f"{type(model).__name__}; change --spec, or drop vlkernels"
        )
    gpt = model.language_model if has_tower else model
    own = {
        layer.self_attention for layer in gpt.decoder.layers if _path_of(layer.self_attention) == SLIME_DELTA_NET_LAYER
    }
    adopt_layers(model, known=own)
    for module in own:
        net = module.linear_attn
        sizes = DeltaNet(net.num_k_heads, net.num_v_heads, net.head_k_dim, net.head_v_dim, net.conv_kernel_size)
        install_delta_net(module, sizes, _replicated_delta_net)
    architecture = architecture_of(hf_config)
    if has_tower:
        architecture = replace(architecture, vocabulary=replace(architecture.vocabulary, size=gpt.vocab_size))
        WholeTowerRunner(model, architecture, chunk, "model.visual").install()
    else:
        Runner(model, _text_part(architecture, gpt), chunk).install()


def _text_part(architecture: Architecture, gpt: "GPTModel") -> Architecture:
    """Describe the decoder that slime's flags have built, of a checkpoint that may also have a tower."""
    return Architecture(
        Vocabulary(gpt.vocab_size),
        gpt.config.num_attention_heads,
        gpt.config.num_query_groups,
        architecture.layers[: gpt.config.num_layers],
        experts_per_token=architecture.experts_per_token,
        has_qk_norm=architecture.has_qk_norm,
        has_output_gate=architecture.has_output_gate,
        delta_net=architecture.delta_net,
    )


def _replicated_delta_net(module: "MegatronModule", job: Job, hidden: Tensor) -> tuple[Tensor, None]:
    """Run slime's layer on a pack. Every tensor-parallel rank has all of its weights, and does the same work."""
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region, scatter_to_sequence_parallel_region

    net, is_sliced = module.linear_attn, module.config.sequence_parallel
    if is_sliced:
        hidden = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
    hidden = module.input_layernorm(hidden.squeeze(1))  # [tokens, width]
    inputs = delta_inputs(net, net.in_proj_qkv(hidden), net.in_proj_a(hidden), net.in_proj_b(hidden))
    out = job.recur(inputs, module.layer_number - 1).flatten(0, 1)  # [tokens * value heads, value dim]
    out = net.out_proj(net.norm(out, net.in_proj_z(hidden).view(out.shape)).view(len(hidden), 1, -1))
    return scatter_to_sequence_parallel_region(out) if is_sliced else out, None


def _path_of(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"
