"""All the memory of one GPU under the FSDP2 example, on meta tensors and a fake process group."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp._fully_shard import _fsdp_param_group, _fully_shard

import vlkernels as vlk
from examples import train_fsdp2_cp as example
from instruments.fake_cluster import fake_ranks
from instruments.meter import Meter
from instruments.reference_workload import config_of, planned_group, random_model, with_pixels_on_cpu
from instruments.traces import stock_sample
from vlkernels.planner.commands import fsdp2_flags
from vlkernels.planner.layouts import Layout
from vlkernels.planner.run import Run


def peak_of(run: Run, layout: Layout) -> int:
    """Of rank 0, over an update and a step. Adam's moments are there, and an earlier micro-batch's gradients."""
    with prepared_example(run, layout) as (model, optimizer):
        gc.collect()
        with Meter() as meter, meter.following_resizes():
            for tensor in (*model.parameters(), *model.buffers()):
                meter.track(tensor)
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.grad = torch.zeros_like(parameter)
            optimizer.step()
            if run.packed:
                group = with_pixels_on_cpu(planned_group(run, run.group))
                vlk.completion_logprobs(model, [group.prompt], [group.completions]).sum().backward()
            else:
                stock_sample(vlk.unpatch(model), planned_group(run, 1))
            optimizer.step()
    return meter.peak


@contextmanager
def prepared_example(run: Run, layout: Layout) -> Iterator[tuple[Any, torch.optim.Optimizer]]:
    """FSDP2 takes the meta device for its own, with the CPU's streams."""
    options = example.parser.parse_args(" ".join(["--model - --video -", *fsdp2_flags(run, layout)]).split())
    with (
        fake_ranks(0, run.gpus),
        patch.object(torch, "meta", torch.cpu, create=True),
        patch.object(_fully_shard, "_get_device_from_mesh", lambda _: torch.device("meta")),
        patch.object(_fsdp_param_group.FSDPParamGroup, "_validate_no_meta_params", lambda _: None),
    ):
        mesh = init_device_mesh("cpu", (layout.dp, layout.cp), mesh_dim_names=("data", "cp"))
        yield example.prepare(random_model(config_of(run.model), "meta"), options, mesh)
