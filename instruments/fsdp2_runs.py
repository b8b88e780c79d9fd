"""All the memory of one GPU under FSDP2, on meta tensors and a fake process group.

The model is sharded by the example, by Accelerate as under TRL, or by verl, and set up as the planned command says.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils import FullyShardedDataParallelPlugin, fsdp2_prepare_model
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard import _fsdp_param_group, _fully_shard

import vlkernels as vlk
from examples import train_fsdp2_cp as example
from instruments.fake_cluster import fake_ranks
from instruments.meter import Meter
from instruments.planned_runs import Trace, budget_of, planned_config, planned_samples
from instruments.reference_workload import planned_group, random_model
from instruments.traces import stock_sample
from vlkernels.integrations import regroup
from vlkernels.planner.commands.shell import lora_targets
from vlkernels.planner.layouts import RankLayout, work_of
from vlkernels.planner.run import RunSpec
from vlkernels.planner.trainers import FSDP2, TRL


def trace_of(run: RunSpec, layout: RankLayout) -> Trace:
    """Of rank 0, over a step's last pack and the step. Adam's moments are there, and any earlier pack's gradients."""
    work = work_of(run, layout)
    with prepared(run, layout) as (model, optimizer), budget_of(run) as steps:
        gc.collect()
        with Meter() as meter, meter.following_resizes():
            for tensor in (*model.parameters(), *model.buffers()):
                meter.track(tensor)
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.grad = torch.zeros_like(parameter)
            optimizer.step()
            if work.per_step == 1:
                optimizer.zero_grad()
            if run.packed:
                samples = planned_samples(run, work.samples)
                (pack,) = regroup.cut_packs(model, samples, [range(work.samples)], in_step=()).packs
                regroup.score(model, pack, entropy=run.trainer is not FSDP2).sum().backward()
            else:
                stock_sample(vlk.unpatch(model), planned_group(run, 1))
            optimizer.step()
    return Trace(meter.peak, max(steps, default=None), meter.flops)


@contextmanager
def prepared(run: RunSpec, layout: RankLayout) -> Iterator[tuple[Any, torch.optim.Optimizer]]:
    """FSDP2 takes the meta device for its own, with the CPU's streams."""
    with (
        fake_ranks(0, run.gpus),
        patch.object(torch, "meta", torch.cpu, create=True),
        patch.object(_fully_shard, "_get_device_from_mesh", lambda _: torch.device("meta")),
        patch.object(_fsdp_param_group.FSDPParamGroup, "_validate_no_meta_params", lambda _: None),
    ):
        mesh = init_device_mesh("cpu", (layout.dp, layout.cp), mesh_dim_names=("data", "cp"))
        base = random_model(planned_config(run.model), "meta")
        yield _by_the_example(base, run, mesh) if run.trainer is FSDP2 else _by_a_trainer(base, run, mesh, layout.ddp)


def _by_the_example(base: Any, run: RunSpec, mesh: DeviceMesh) -> tuple[Any, torch.optim.Optimizer]:
    options = example.parser.parse_args(["--model=-", "--video=-", f"--lora-rank={run.lora_rank}"])
    vars(options).update(train_tower=run.train_tower, no_recompute=run.recompute != "full", offload=run.offload)
    return example.prepare(base, options, mesh)


def _by_a_trainer(base: Any, run: RunSpec, mesh: DeviceMesh, is_ddp: bool) -> tuple[Any, torch.optim.Optimizer]:
    """DDP's wrapper cannot run on meta tensors, so a trace lacks its buckets, which are one copy of the gradients."""
    if run.recompute == "full":
        base.gradient_checkpointing_enable({"use_reentrant": False})
    base.model.visual.requires_grad_(run.train_tower)
    model = base.float() if run.trainer is not TRL and not run.lora_rank else base
    if run.lora_rank:
        adapters = LoraConfig(r=run.lora_rank, target_modules=list(lora_targets(run)))
        model = get_peft_model(base, adapters, autocast_adapter_dtype=run.trainer is TRL)
        if not run.train_tower:  # its MLPs may have the names of the decoder's
            base.model.visual.requires_grad_(False)
    vlk.patch(model.train(), cp_group=mesh["cp"], offload=run.offload)
    if not is_ddp:
        (_shard_as_trl if run.trainer is TRL else _shard_as_verl)(model, init_device_mesh("cpu", (mesh.size(),)))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return model, torch.optim.AdamW(trained, foreach=run.trainer is not TRL)  # TRL's is fused, and has no copies


def _shard_as_trl(model: Any, mesh: DeviceMesh) -> None:
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    plugin.set_mixed_precision("bf16", override=True)
    accelerator = SimpleNamespace(state=SimpleNamespace(fsdp_plugin=plugin), torch_device_mesh={(): mesh})
    vars(accelerator).update(parallelism_config=SimpleNamespace(fsdp_dim_names=()), mixed_precision="bf16")
    vars(accelerator).update(is_main_process=False, device=torch.device("meta"))
    fsdp2_prepare_model(accelerator, model)


def _shard_as_verl(model: Any, mesh: DeviceMesh) -> None:
    from verl.utils.fsdp_utils import apply_fsdp2

    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    apply_fsdp2(model, {"mesh": mesh, "mp_policy": policy, "reshard_after_forward": True}, {})
