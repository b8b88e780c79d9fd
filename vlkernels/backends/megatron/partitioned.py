"""A batch in vlkernels' own layout: uneven shares, any lengths, and shared prompts."""

from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from vlkernels.backends.megatron.attention import CoreAttention
from vlkernels.frameworks.requirements import MEGATRON
from vlkernels.layout.partition import Partition

if TYPE_CHECKING:
    from megatron.core.models.common.embeddings import RotaryEmbedding
    from megatron.core.models.gpt import GPTModel


_PER_TOKEN = ("rope", "mrope")
_NO_ROTATION = ("none", "learned_absolute")


def partitioned(model: nn.Module, partition: Partition) -> Any:
    """Return the `packed_seq_params` of a batch that `vlkernels.partition` spread over the context-parallel group.

    Give the model this rank's tokens, those at `partition.indices(rank)`, of the ids, positions and labels. For
    such a batch the `GPTModel` in `model` rotates each token by its `position_ids`, not by its place in the zigzag.

    Megatron's zigzag needs every length to divide by twice the CP size. A partition does not, and may share a prompt:

        partition = vlk.partition(vlk.Mask.shared_prefix([(prompt_length, completion_lengths)]), cp_size)
        mine, params = partition.indices(cp_rank), partitioned(model, partition)
        losses = model(ids[:, mine], position_ids[..., mine], None, labels=labels[:, mine], packed_seq_params=params)

    A completion's positions restart where its prompt ends. The prompt's last token predicts the first token of every
    completion, which one label cannot say: end the shared part a token early, and start each completion with it.

    The batch size is 1. SP needs the pack's length to divide by TP x CP, and PP needs `variable_seq_lengths=True`.
    """
    if not isinstance(partition, Partition):
        raise TypeError(f"expected the result of vlkernels.partition(mask, world_size), got {type(partition).__name__}")
    gpt_class, _ = MEGATRON.require(
        "megatron.core.models.gpt.GPTModel", "megatron.core.models.gpt.GPTModel._preprocess"
    )
    gpt = next((module for module in model.modules() if isinstance(module, gpt_class)), None)
    if gpt is None or type(gpt)._preprocess is not gpt_class._preprocess:
        raise TypeError(f"expected Megatron's own GPTModel, bare or wrapped; got {type(model).__name__}")
    _check_model(gpt, partition)
    gpt._preprocess = partial(_preprocess, gpt)
    return _carrying(partition)


def _carrying(partition: Partition) -> Any:
    from megatron.core.packed_seq_params import PackedSeqParams

    params = PackedSeqParams(qkv_format="sbhd")  # for thd, Megatron would work out each token's angle from offsets
    params.partition = partition
    return params


def rope_angles(rotary: "RotaryEmbedding", positions: Tensor, farthest: int) -> Tensor:
    """Return RoPE's angles, [tokens, 1, 1, dim], at positions of up to `farthest`."""
    return rotary(1 << farthest.bit_length(), packed_seq=True)[positions]  # Megatron caches a table for each length


def mrope_angles(gpt: "GPTModel", positions: Tensor) -> Tensor:
    """Return M-RoPE's angles, [tokens, 1, 1, dim], at `positions` of [3, 1, tokens]."""
    rotary = gpt.rotary_pos_emb
    group, rotary.cp_group = rotary.cp_group, None  # or it would take a zigzag of these positions
    try:
        return rotary(positions, gpt.mrope_section)
    finally:
        rotary.cp_group = group


def _check_model(gpt: "GPTModel", partition: Partition) -> None:
    mixers = [layer.self_attention for layer in gpt.decoder.layers]
    if other := next((mixer for mixer in mixers if not hasattr(mixer, "attn_mask_type")), None):
        raise ValueError(f"a {type(other).__name__} cannot read a partition; use completion_logprobs to share prompts")
    if not all(isinstance(mixer.core_attention, CoreAttention) for mixer in mixers):
        raise ValueError("the stock attention cannot read a partition; build the model from with_core_attention(spec)")
    if gpt.position_embedding_type not in _PER_TOKEN + _NO_ROTATION or gpt.config.mtp_num_layers:
        raise ValueError(
            f"a partitioned batch needs one of the position types {', '.join(_PER_TOKEN + _NO_ROTATION)} and no "
            f"multi-token prediction; this model has {gpt.position_embedding_type!r} and "
            f"mtp_num_layers={gpt.config.mtp_num_layers}, so give it Megatron's own layout"
        )
    config = gpt.config
    if partition.world_size != config.context_parallel_size:
        raise ValueError(
            f"the partition is over {partition.world_size} ranks, but context_parallel_size is "
            f"{config.context_parallel_size}; build it with that size"
        )
    multiple = config.context_parallel_size * config.tensor_model_parallel_size
    if config.sequence_parallel and partition.mask.tokens % multiple:
        raise ValueError(
            f"sequence parallelism needs a multiple of {multiple} tokens, but the pack has {partition.mask.tokens}; "
            f"end it with a spare sequence of {-partition.mask.tokens % multiple}"
        )


def _preprocess(gpt: "GPTModel", *args: object, **kwargs: Tensor) -> tuple[Any, ...]:
    stock, kind = type(gpt)._preprocess, gpt.position_embedding_type
    if kind not in _PER_TOKEN or not hasattr(kwargs.get("packed_seq_params"), "partition"):
        return stock(gpt, *args, **kwargs)
    if kwargs["position_ids"] is None:
        raise ValueError("a partitioned batch needs position_ids on every pipeline stage; pass this rank's tokens")
    gpt.position_embedding_type = "none"
    try:
        hidden, _, *rest = stock(gpt, *args, **kwargs)
    finally:
        gpt.position_embedding_type = kind
    return hidden, _angles(gpt, kwargs["position_ids"]), *rest


def _angles(gpt: "GPTModel", positions: Tensor) -> Tensor:
    """Return the angles of RoPE or M-RoPE, [tokens, 1, 1, dim]."""
    if positions.shape[-2] != 1:
        raise ValueError(f"a partitioned batch is one sequence, but position_ids has shape {tuple(positions.shape)}")
    if gpt.position_embedding_type == "rope":
        return rope_angles(gpt.rotary_pos_emb, positions[0], int(positions.max()))
    return mrope_angles(gpt, positions)
