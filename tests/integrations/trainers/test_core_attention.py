"""Megatron's real `GPTModel` with `CoreAttention`, against one rank with stock attention."""

import zlib
from argparse import Namespace
from dataclasses import dataclass
from itertools import accumulate

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
)
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.spec_utils import import_module

import vlkernels as vlk
from tests.integrations.trainers.comparing import assert_small
from tests.support.ranks import run_ranks
from vlkernels.integrations.megatron import CoreAttention, partitioned, with_core_attention

VOCABULARY, LAYERS = 64, 2
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SELECTIVE = {"recompute_granularity": "selective"}
# Two micro-batches with different lengths, so that a layout kept from the other one would show.
LENGTHS = {
    "sbhd": [[32, 32], [32, 32]],
    "thd": [[16, 32, 16], [48, 16]],
    "padded": [[13, 32, 1], [35, 9]],
    "shared": [[23, 5, 1, 7], [30, 3, 4, 3]],  # a prompt and its completions
}


@dataclass
class Case:
    layout: str
    tp: int = 1
    cp: int = 1
    pp: int = 1
    rope: str = "rope"
    options: dict | None = None
    batch_cp: int | None = None  # the size of the group that each batch names


def config_for(tp=1, cp=1, pp=1, **options):
    sizes = {"num_layers": LAYERS, "hidden_size": 64, "num_attention_heads": 4, "num_query_groups": 2}
    qwen = {"normalization": "RMSNorm", "qk_layernorm": True, "gated_linear_unit": True, "activation_func": F.silu}
    return TransformerConfig(
        **sizes | qwen | {"attention_dropout": 0.0} | options,
        add_bias_linear=False,
        hidden_dropout=0.0,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        mrope_section=[4, 2, 2],
        tensor_model_parallel_size=tp,
        context_parallel_size=cp,
        pipeline_model_parallel_size=pp,
        sequence_parallel=tp > 1,
    )


def sequences(layout, step):
    """Each sequence's ids, labels and loss weights. Completions are written out with their prompt."""
    generator = torch.Generator().manual_seed(step)
    parts = [torch.randint(VOCABULARY, (3, n), generator=generator) for n in LENGTHS[layout][step]]
    return parts, [torch.cat([parts[0], tail], 1) for tail in parts[1:]] if layout == "shared" else parts


def positions_of(places, rope):
    return torch.stack([places // 4, places % 5, places % 3])[:, None] if rope == "mrope" else places[None]


def zigzag(lengths, rank, ranks):
    pieces = [run.chunk(2 * ranks) for run in torch.arange(sum(lengths)).split(lengths)]
    return torch.cat([torch.cat([run[rank], run[-1 - rank]]) for run in pieces])


def batch_for(case, model, step, group):
    """The ids, labels and weights of this rank's rows, and the model's other arguments."""
    parts, _ = sequences(case.layout, step)
    lengths, rank, ranks = LENGTHS[case.layout][step], group.rank(), group.size()
    if case.layout == "sbhd":
        positions = positions_of(torch.arange(lengths[0]), case.rope)
        return torch.stack(parts, 1)[..., zigzag(lengths[:1], rank, ranks)], positions, None
    if case.layout == "shared":
        partition = vlk.partition(vlk.Mask.shared_prefix([(lengths[0], lengths[1:])]), ranks)
        places = torch.cat([torch.arange(lengths[0]), *(lengths[0] + torch.arange(n) for n in lengths[1:])])
        parts[0][2] *= len(parts) - 1
        rows = partition.indices(rank)
        return torch.cat(parts, 1)[:, None, rows], positions_of(places[rows], case.rope), partitioned(model, partition)
    stored = [-(-length // 16) * 16 for length in lengths]
    tokens = torch.cat([F.pad(part, (0, room - part.shape[1])) for part, room in zip(parts, stored, strict=True)], 1)
    real, padded = (torch.tensor([0, *accumulate(sizes)], dtype=torch.int32) for sizes in (lengths, stored))
    params = PackedSeqParams("thd", real, real, max_seqlen_q=max(stored), max_seqlen_kv=max(stored))
    if case.layout == "padded":
        params.cu_seqlens_q_padded = params.cu_seqlens_kv_padded = padded
    if case.batch_cp:
        params.cp_group, params.local_cp_size = group, ranks
    return tokens[:, None, zigzag(stored, rank, ranks)], None, params


def shard_of(name, whole, tp):
    rank = parallel_state.get_tensor_model_parallel_rank()
    if whole.ndim == 1:
        return whole
    if "linear_fc1" in name:
        return torch.cat([half.chunk(tp)[rank] for half in whole.chunk(2)])
    return whole.chunk(tp, int("linear_proj" in name or "linear_fc2" in name))[rank]


def seeded_model(case, spec):
    """The model, and its parameters by their names in a model that is not pipelined."""
    first, last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    config = config_for(case.tp, case.cp, case.pp, **case.options or {})
    model = GPTModel(config, spec, VOCABULARY, 64, first, last, position_embedding_type=case.rope)
    model.model_type = ModelType.encoder_or_decoder
    stage = parallel_state.get_pipeline_model_parallel_rank()
    parameters = {name.replace("layers.0", f"layers.{stage}"): value for name, value in model.named_parameters()}
    for name, parameter in parameters.items():
        shape = list(parameter.shape)
        if parameter.ndim == 2:
            shape[int("linear_proj" in name or "linear_fc2" in name)] *= case.tp
        whole = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) * 0.15
        parameter.data.copy_(shard_of(name, whole + (parameter.ndim == 1), case.tp))
    return model, parameters


def stock_on_one_rank(_, case):
    parallel_state.initialize_model_parallel()
    spec = get_gpt_layer_with_transformer_engine_spec(qk_layernorm=True)
    model, parameters = seeded_model(Case(case.layout, rope=case.rope), spec)
    total = 0
    for step in range(2):
        for ids, labels, weights in sequences(case.layout, step)[1]:
            positions = positions_of(torch.arange(len(ids)), case.rope)
            total = total + (model(ids[None], positions, None, labels=labels[None]) * weights).sum() / 2000
    total.backward()
    return total.item(), {name: parameter.grad for name, parameter in parameters.items()}


def ours_on_each_rank(_, case, wanted):
    parallel_state.initialize_model_parallel(case.tp, case.pp, context_parallel_size=case.cp)
    cp_group = group = parallel_state.get_context_parallel_group()
    if case.batch_cp:
        group = dist.new_subgroups(case.batch_cp)[0]
    spec = with_core_attention(get_gpt_layer_with_transformer_engine_spec(qk_layernorm=True))
    model, parameters = seeded_model(case, spec)
    total = torch.zeros(())

    def forward_step(steps, model):
        (ids, labels, weights), positions, params = batch_for(case, model, next(steps), group)

        def loss_of(per_token):  # the schedule multiplies it by the CP size, and divides by the two micro-batches
            loss = (per_token * weights).sum() / 2000 * group.size() / case.cp
            total.add_(loss.detach())
            return loss * 2 / case.cp, {}

        return model(ids, positions, None, labels=labels, packed_seq_params=params), loss_of

    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(range(2)),
        model=[model],
        num_microbatches=2,
        seq_length=64,
        micro_batch_size=1,
    )
    dist.all_reduce(total)
    errors = {"loss": abs(total.item() / case.tp - wanted[0])}
    for name, parameter in parameters.items():
        dist.all_reduce(parameter.grad, group=cp_group)
        if parameter.ndim == 1:
            dist.all_reduce(parameter.grad, group=parallel_state.get_tensor_model_parallel_group())
        expected = wanted[1][name]
        errors[name] = ((parameter.grad - shard_of(name, expected, case.tp)).abs().max() / expected.abs().max()).item()
    return errors


CASES = {
    "one rank": Case("padded"),
    "CP2 sbhd": Case("sbhd", cp=2),
    "CP4 thd": Case("thd", cp=4),
    "CP2 all-to-all, padded, selective": Case("padded", cp=2, options=SELECTIVE | {"cp_comm_type": "a2a"}),
    "CP2 ring, full recompute": Case("thd", cp=2, options=FULL | {"cp_comm_type": "p2p"}),
    "batches on half the CP ranks": Case("thd", cp=4, batch_cp=2, rope="none"),  # RoPE in 0.19 ignores the group
    "TP2 SP": Case("sbhd", tp=2),
    "PP2": Case("thd", pp=2, options=SELECTIVE),
    "TP2 SP PP2 CP2": Case("padded", tp=2, cp=2, pp=2, options=FULL),
    "shared prompt, uneven on CP3": Case("shared", cp=3, options=SELECTIVE),
    "shared prompt, TP2 SP PP2 CP2, M-RoPE": Case("shared", tp=2, cp=2, pp=2, rope="mrope", options=FULL),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_loss_and_gradients_equal_one_ranks(case, record_property):
    (wanted,) = run_ranks(1, stock_on_one_rank, case)
    for errors in run_ranks(case.tp * case.cp * case.pp, ours_on_each_rank, case, wanted):
        assert_small(errors, record_property)


def attend(q, k, v, mask=None, kind=AttnMaskType.causal, **kwargs):
    return CoreAttention(config_for(), 1, kind, "self")(q, k, v, mask, attn_mask_type=kind, **kwargs)


@pytest.mark.parametrize("kind", [AttnMaskType.padding_causal, AttnMaskType.no_mask])
def test_padding_reaches_no_token_and_gives_zeros(kind):
    q, k, v = torch.randn(3, 20, 2, 16)
    for x in (q, k, v):
        x[5:8] = x[17:] = torch.nan
    real, padded = torch.tensor([0, 5, 14]), torch.tensor([0, 8, 18])
    out = attend(q, k, v, kind=kind, packed_seq_params=PackedSeqParams("thd", real, real, padded, padded))
    for rows in (slice(0, 5), slice(8, 17)):
        inputs = (x[rows].transpose(0, 1) for x in (q, k, v))
        expected = F.scaled_dot_product_attention(*inputs, is_causal=kind != AttnMaskType.no_mask)
        torch.testing.assert_close(out[rows], expected.transpose(0, 1).flatten(1))
    assert not out[5:8].any() and not out[17:].any()


def test_offsets_changed_in_place_are_read_again():
    q, k, v = torch.randn(3, 8, 2, 16)
    params = PackedSeqParams("thd", torch.tensor([0, 3, 8]))
    attend(q, k, v, packed_seq_params=params)
    params.cu_seqlens_q[1] = 5
    fresh = PackedSeqParams("thd", torch.tensor([0, 5, 8]))
    assert torch.equal(attend(q, k, v, packed_seq_params=params), attend(q, k, v, packed_seq_params=fresh))


def test_a_dense_mask_is_refused_unless_it_adds_only_trailing_padding():
    q, k, v = torch.randn(3, 6, 1, 2, 16)
    causal = torch.ones(1, 1, 6, 6).triu(1).bool()
    assert torch.equal(attend(q, k, v, causal | (torch.arange(6) > 3)), attend(q, k, v))
    for mask in (causal | (torch.arange(6) < 2), torch.tensor([[0, 0, 1, 1, 1, 1]])):
        with pytest.raises(ValueError, match="left padding"):
            attend(q, k, v, mask)
    with pytest.raises(ValueError, match="attention_bias"):
        attend(q, k, v, attention_bias=torch.zeros(1, 2, 6, 6))


def refusals(_):
    parallel_state.initialize_model_parallel(context_parallel_size=2)
    stock = get_gpt_layer_with_transformer_engine_spec()
    ours = with_core_attention(stock)
    for name, value in {"attention_dropout": 0.1, "window_size": (8, 0), "softmax_type": "learnable"}.items():
        with pytest.raises(ValueError, match=f"does not support {name}"):
            GPTModel(config_for(**{name: value}), ours, VOCABULARY, 64)
    partition = vlk.partition(vlk.Mask.causal([7]), 2)
    with pytest.raises(ValueError, match="with_core_attention"):
        partitioned(GPTModel(config_for(cp=2), stock, VOCABULARY, 64), partition)
    with pytest.raises(ValueError, match="over 2 ranks"):
        partitioned(GPTModel(config_for(), ours, VOCABULARY, 64), partition)
    q, offsets = torch.randn(5, 2, 16), torch.tensor([0, 6, 10])
    with pytest.raises(ValueError, match="4 equal pieces, but one has 6"):
        CoreAttention(config_for(cp=2))(q, q, q, packed_seq_params=PackedSeqParams("thd", offsets))
    offsets = torch.tensor([0, 5])
    alone = CoreAttention(config_for(cp=2))(q, q, q, packed_seq_params=Namespace(local_cp_size=1))
    assert torch.equal(alone, attend(q, q, q))


def test_what_cannot_be_served_is_refused_by_name():
    run_ranks(2, refusals)


@pytest.mark.parametrize("make", [get_gpt_layer_local_spec, get_gpt_layer_with_transformer_engine_spec])
def test_only_the_core_attention_of_a_spec_changes(make):
    stock = make()
    before = repr(stock)
    ours = with_core_attention(stock)
    assert repr(stock) == before
    replaced = repr(stock.submodules.self_attention.submodules.core_attention)
    assert repr(ours) == before.replace(replaced, repr(CoreAttention)) != before
    with pytest.raises(TypeError, match="without submodules"):
        with_core_attention(make)


def built_from_slimes_flag(_):
    parallel_state.initialize_model_parallel()
    config = config_for()
    make = import_module(["vlkernels.integrations.megatron", "slime_spec"])  # as slime reads --spec
    ours = GPTModel(config, make(Namespace(transformer_impl="transformer_engine"), config, None), VOCABULARY, 64)
    stock = GPTModel(config, get_gpt_decoder_block_spec(config, True), VOCABULARY, 64)
    with pytest.raises(ValueError, match="--allgather-cp"):
        make(Namespace(allgather_cp=True), config, None)
    ours.load_state_dict(stock.state_dict())
    assert all(isinstance(layer.self_attention.core_attention, CoreAttention) for layer in ours.decoder.layers)
    ids, positions = torch.randint(VOCABULARY, (2, 9)), torch.arange(9).expand(2, 9)
    torch.testing.assert_close(ours(ids, positions, None), stock(ids, positions, None))


def test_the_spec_for_slime_loads_a_stock_checkpoint_and_gives_its_logits():
    run_ranks(1, built_from_slimes_flag)
