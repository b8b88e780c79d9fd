"""How many parameters a run trains, and how many a Megatron rank holds."""

from typing import NamedTuple

from vlkernels.planner.layouts import RankLayout
from vlkernels.planner.run import BF16, FP32, RunSpec


class ParameterCounts(NamedTuple):
    held: float  # by one rank
    trained: float
    optimized: float  # its part of the distributed optimizer


def tower_trained(run: RunSpec) -> int:
    tower = run.model.tower
    if tower is None or not run.train_tower:
        return 0
    return tower.adapter_parameters(run.model.width, run.lora_rank) if run.lora_rank else run.model.tower_parameters


def megatron_parameters(run: RunSpec, layout: RankLayout, stage: int) -> ParameterCounts:
    """Count a rank's parameters. The first stage has the tower, and both end stages have tied embeddings."""
    model, rank, tp = run.model, run.lora_rank, layout.tp
    layers, first, last = model.layers // layout.pp, stage == 0, stage == layout.pp - 1
    tables = max(first, last) if model.tied else first + last
    tower = first / tp if run.splits_tower else first
    mlp, local_experts = (0, model.experts / layout.ep) if model.experts else (1, 0)
    net, attending = model.recurrent, model.attending((stage + 1) * layers) - model.attending(stage * layers)
    mlp_width = mlp * model.mlp_width + model.shared_width  # of the MLP that every token takes

    dense = (attending * model.attention_parameters + (layers - attending) * model.recurrent_parameters) / tp
    dense += layers * model.width * (3 * mlp_width / tp + model.experts)
    dense += tables * model.embedding_parameters / tp
    experts = layers * local_experts * model.mlp_parameters
    held = dense + experts + tower * model.tower_parameters
    if rank:  # q, k and v share an adapter, as do gate and up; only the side that TP splits is sharded
        split = attending * (2 * (model.q_width + model.kv_width) + model.gate_width) + layers * 3 * mlp_width
        split += (layers - attending) * (net.projected + net.value_width) if net else 0
        dense = rank * (layers * 2 * (1 + bool(mlp_width)) * model.width + split / tp)
        experts = layers * local_experts * rank * (2 * model.width + 3 * model.mlp_width)
        held += dense + experts + tower * tower_trained(run)
    dense += tower * tower_trained(run)
    replicas = layout.cp * layout.dp
    return ParameterCounts(held, dense + experts, dense / replicas + experts / (replicas * tp / layout.ep))


def fsdp2_layer_trained(run: RunSpec, attends: bool = True) -> int:
    """Count a layer's trained parameters. Each projection has an adapter, but a MoE's experts have none."""
    model, net = run.model, None if attends else run.model.recurrent
    if not run.lora_rank:
        return (model.recurrent_parameters if net else model.attention_parameters) + model.feed_forward_parameters
    attention = 4 * model.width + 2 * (model.q_width + model.kv_width) + model.gate_width
    mixer = 5 * model.width + net.projected + net.value_width if net else attention
    return run.lora_rank * (mixer + (0 if model.experts else 3 * (model.width + model.mlp_width)))


def fsdp2_decoder_trained(run: RunSpec, layers: int) -> int:
    """Count the trained parameters of the first `layers`."""
    attending = run.model.attending(layers)
    return attending * fsdp2_layer_trained(run) + (layers - attending) * fsdp2_layer_trained(run, attends=False)


def fsdp2_trained(run: RunSpec) -> int:
    tables = 0 if run.lora_rank else (2 - run.model.tied) * run.model.embedding_parameters
    return fsdp2_decoder_trained(run, run.model.layers) + tables + tower_trained(run)


def stored_bytes(run: RunSpec, parameters: float) -> float:
    """Size some frozen linear weights of the decoder's layers."""
    bits = run.model.quantization.bits if run.model.quantization and run.stays_quantized else None
    return parameters * (bits / 8 if bits else BF16)


def frozen_bytes(run: RunSpec) -> float:
    """Size the whole model as LoRA holds it. Tables and the tower are not quantised."""
    model = run.model
    return stored_bytes(run, model.layers_parameters) + BF16 * (model.parameters - model.layers_parameters)


def fsdp2_trained_itemsize(run: RunSpec) -> int:
    """Return the bytes of a trained weight, which its gradient and each of its moments have too."""
    return FP32 if run.trainer.fp32_adapters or not run.lora_rank else BF16
