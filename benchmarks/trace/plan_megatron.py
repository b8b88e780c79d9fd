"""All the memory of one GPU under ms-swift, with the plugin or stock, for a planned layout."""

from benchmarks.trace.swift import _trace, build_pipeline, samples_of  # first: it sets up the stand-ins

# isort: split
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from swift.megatron.trainers import rlhf_mixin
from swift.megatron.trainers.vocab_parallel_utils import compute_logps_and_entropy_from_logits
from swift.megatron.utils import get_packed_seq_params
from torch import Tensor

from instruments.meter import Meter, StockOnMeta
from instruments.planned_runs import Trace, budget_of, planned_samples
from instruments.reference_workload import config_of, planned_group
from vlkernels.planner.commands.swift import swift_flags
from vlkernels.planner.layouts import RankLayout, work_of
from vlkernels.planner.run import RunSpec


def trace_of(run: RunSpec, layout: RankLayout) -> Trace:
    """The larger of the first rank's, which has the tower, and the last one's, which has the head."""
    flags = swift_flags(replace(run, engine_share=0.3), layout)  # no engine starts, but a server would be called
    traces = []
    for rank in (0, run.gpus - 1) if layout.pp > 1 else (0,):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:  # Megatron sets up its groups once
            traces.append(pool.submit(_packed if run.packed else _stock, run, layout, flags, rank).result())
    return traces[0]._replace(peak=max(trace.peak for trace in traces))


def _packed(run: RunSpec, layout: RankLayout, flags: dict[str, Any], rank: int) -> Trace:
    samples = planned_samples(run, work_of(run, layout).samples)
    with budget_of(run) as steps:
        _, peak = _trace(config_of(run.model), samples, flags, rank, run.gpus)
    return Trace(peak, max(steps, default=None))


def _stock(run: RunSpec, layout: RankLayout, flags: dict[str, Any], rank: int) -> Trace:
    """ms-swift's model, optimizer and log-probs, driven as its trainer does. That itself reads values from the device.

    Its trainer keeps every sample of a generation on the device, and gives the old policy a copy of one.
    """
    pipeline = build_pipeline(config_of(run.model), flags, rank, run.gpus, plugin=False)
    with Meter() as meter:
        trainer = pipeline.prepare_trainer()
        masters = [weight for group in trainer.optimizer.param_groups for weight in group["params"]]
        trainer.moments = [torch.empty_like(weight) for weight in masters * 2]
        meter.peak = meter.live

        (model,), (inner,), args = trainer.wrapped_models, trainer.unwrapped_models, trainer.args
        trainer._prepare_vit_gradient_checkpointing(inner)
        inputs = _stock_inputs(run, layout, args)
        held = args.generation_batch_size // layout.dp - 1
        trainer.pixels = [torch.empty_like(inputs["pixel_values_videos"]) for _ in range(held)]

        def forward(inputs: dict[str, Any]) -> Tensor:
            if not inner.pre_process:
                shape = (inputs["input_ids"].shape[1] // layout.tp, 1, run.model.width)
                inner.set_input_tensor(torch.empty(shape, dtype=args.torch_dtype, device="meta", requires_grad=True))
            output = model(**inputs)
            labels = inputs["input_ids"].to("meta")
            return compute_logps_and_entropy_from_logits(output, labels)[0] if inner.post_process else output

        with StockOnMeta():
            with torch.no_grad():
                model.eval()
                forward(inputs | {"pixel_values_videos": inputs["pixel_values_videos"].clone()})
            model.train()
            in_flight = min(args.num_microbatches, layout.pp - rank * layout.pp // run.gpus)
            outputs = [forward(inputs) for _ in range(in_flight)]
            outputs[0].backward(torch.empty_like(outputs[0]))
    return Trace(meter.peak)


def _stock_inputs(run: RunSpec, layout: RankLayout, args: Any) -> dict[str, Any]:
    group = planned_group(run, 1)
    ids = torch.from_numpy(samples_of(group)[0].ids)
    ids = torch.nn.functional.pad(ids, (0, -len(ids) % layout.tp))[None]
    positions = torch.arange(ids.shape[1])[None]
    return {name: group.prompt[name] for name in ("pixel_values_videos", "video_grid_thw")} | {
        "input_ids": ids,
        "position_ids": positions.expand(3, 1, -1).to("meta"),
        "packed_seq_params": get_packed_seq_params(args, positions),
    }


def _route_evenly(self: Any, point: str, tokens_per_expert: Tensor | None = None) -> Tensor | None:
    """In place of reading the counts from the device: every expert gets as many tokens, from every rank."""
    if point != self.cuda_dtoh_point:
        return tokens_per_expert
    rows, experts = self.routing_map.shape[0] * self.config.moe_router_topk, self.num_experts
    counts = (torch.arange(experts + 1) * rows // experts).diff().view(self.ep_size, -1)
    self.num_out_tokens, self.input_splits = rows, counts.sum(1).numpy()
    self.num_global_tokens_per_local_expert = counts[:1].expand(self.ep_size, -1).contiguous()
    self.output_splits = self.num_global_tokens_per_local_expert.sum(1).numpy()
    self.output_splits_tp = self.output_splits.sum(keepdims=True)
    return self.num_global_tokens_per_local_expert.sum(0)


MoEAlltoAllTokenDispatcher._maybe_dtoh_and_synchronize = _route_evenly
rlhf_mixin.get_current_device = torch.cuda.current_device  # where full tuning puts its reference model
