"""The real sampler on tensors without values, and the bytes and launches of its decoding steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

import vlkernels as vlk
from instruments.fake_cluster import fake_ranks
from instruments.meter import Meter, TrafficMeter
from vlkernels.generation import sampling
from vlkernels.generation.batch import Batch
from vlkernels.generation.decoding import Decoder
from vlkernels.memory.sampling import PAGE_SIZE
from vlkernels.ops.decode.plan import DecodePlanner
from vlkernels.packing.architecture import LINEAR_ATTENTION


@contextmanager
def sampling_without_values() -> Iterator[None]:
    """Inside, every sample is zeros, and the decode kernel is not launched."""
    with (
        patch("vlkernels.generation.sampler.Sampler.choose", lambda _, x, *__: ([0] * len(x), [0.0] * len(x))),
        patch("vlkernels.generation.options.GroupOptions.generator"),
        patch("vlkernels.generation.prefill.to_numpy", lambda tensor: np.zeros(tensor.shape, dtype=np.int64)),
        patch("vlkernels.ops.decode.kernel.launch", lambda *_, **__: None),  # a mock would keep the cache alive
        patch("vlkernels.ops.decode.kernel.architecture", lambda: 90),  # an H100
        patch("vlkernels.ops.launching.why_unsupported", lambda *_, **__: None),
        patch("vlkernels.ops.checks.passes", lambda *_, **__: True),
    ):
        yield


@dataclass
class RolloutTrace:
    """One rank's counts. Bytes are each op's inputs and outputs, with no credit for caches."""

    prefill_flops: int = 0  # with the tower's
    prefill_bytes: int = 0
    steps: int = 0
    step_bytes: int = 0  # of all steps
    step_ops: int = 0  # in one step


class StepMeter(TrafficMeter):
    ops = 0
    counts_traffic = True  # which is slow. `counting_steps` turns it on for a step.

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.counts_traffic:
            return Meter.__torch_dispatch__(self, function, types, args, kwargs)
        before = self.moved
        result = super().__torch_dispatch__(function, types, args, kwargs)
        if function is torch.ops.aten.index_copy_.default:  # it writes a few slots of the cache
            self.moved = before + 2 * args[3].nbytes
        self.ops += self.moved > before
        return result


def trace_rollout(
    model: Any, prompts: list[Any], samples: int, new_tokens: int, rank: int = 0, cp_size: int = 1, **options: Any
) -> RolloutTrace:
    meter = StepMeter([*model.parameters(), *model.buffers()])
    with fake_ranks(rank, cp_size) as ranks, meter, counting_steps(model, meter) as trace:
        vlk.sample_groups(vlk.patch(model, ranks), prompts, samples, new_tokens, stop_tokens=[], seed=0, **options)
    vlk.unpatch(model)
    trace.prefill_flops, trace.prefill_bytes = meter.flops, meter.moved
    return trace


@contextmanager
def counting_steps(model: Any, meter: StepMeter) -> Iterator[RolloutTrace]:
    """Count the decoding steps inside, and leave them out of the meter's own FLOPs and bytes.

    No sample stops early. Steps with the same completions differ only in their keys, so one of them is traced.
    """
    trace, logits, known = RolloutTrace(), Decoder.logits, {}
    config = model.config.get_text_config()
    attending = config.num_hidden_layers - (getattr(config, "layer_types", None) or []).count(LINEAR_ATTENTION)
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    key_bytes = 2 * attending * config.num_key_value_heads * head_size * torch.bfloat16.itemsize

    def counted(decoder: Decoder) -> Tensor:
        running, before = tuple(decoder._batch.running), (meter.flops, meter.moved)
        if running not in known:
            with patch("torch.autocast"), patch.object(meter, "counts_traffic", True):  # meta tensors have none
                logits(decoder)  # the first makes its copies of the adapters
                moved, ops = meter.moved, meter.ops
                result = logits(decoder)
            trace.step_ops = meter.ops - ops + 2 * attending + 1  # with the decode kernel's launches
            known[running] = [result, meter.moved - moved, _keys_read(decoder._batch, config)]
        result, moved, keys = known[running]
        known[running][2] += len(running)
        trace.steps, trace.step_bytes = trace.steps + 1, trace.step_bytes + moved + keys * key_bytes
        meter.flops, meter.moved = before
        return result

    with (
        sampling_without_values(),
        patch.object(Decoder, "logits", counted),
        patch.object(sampling, "_samples"),
        patch.object(sampling, "all_gather_objects", lambda results, _: [results]),
    ):
        yield trace


def _keys_read(batch: Batch, config: Any) -> int:
    """Count the keys that the kernel's own plan for an H100 loads in one layer."""
    table = np.zeros(batch.table.shape, dtype=np.int32)[: len(batch.running)]
    for row, completion in zip(table, batch.running, strict=True):
        pages = np.append(completion.prompt.pages[: len(completion.prompt.ids) // PAGE_SIZE], completion.own_pages)
        row[: len(pages)] = pages
    lengths = torch.tensor([completion.step_inputs()[2] for completion in batch.running], dtype=torch.int32)
    planner = DecodePlanner.of(config.num_attention_heads, config.num_key_value_heads, PAGE_SIZE, lengths.device)
    tasks = planner.plan(torch.from_numpy(table), lengths, "torch").tasks
    return int((tasks[:, 1] - tasks[:, 0]).sum())
