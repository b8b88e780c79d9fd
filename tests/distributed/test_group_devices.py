"""The check between ranks uses a device that the group can send from, however the group was made."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from vlkernels.distributed import consistency
from vlkernels.distributed.communicator import Communicator


@pytest.fixture
def machine_with_a_gpu(monkeypatch):
    """PyTorch sees a GPU, whose default backend is gloo under another name, as NCCL cannot start without one."""
    if not hasattr(dist.Backend, "GPU_ONLY"):
        dist.Backend.register_backend("gpu_only", dist.ProcessGroupGloo, devices=["cuda"])
    monkeypatch.setitem(dist.Backend.default_device_backend_map, "cuda", "gpu_only")
    for name in ("torch.accelerator.current_accelerator", "torch._C._get_accelerator"):
        monkeypatch.setattr(name, mock.Mock(return_value=torch.device("cuda")))
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("backend", "device"),
    [
        (None, "cuda"),  # as init_device_mesh("cuda", ...) starts it
        ("gpu_only", "cuda"),
        ("cuda:gpu_only", "cuda"),
        ("cpu:gloo,cuda:gpu_only", "cuda"),
        ("gloo", "cpu"),
        ("cpu:gloo", "cpu"),
    ],
)
def test_the_report_goes_to_the_groups_device(backend, device, machine_with_a_gpu, monkeypatch):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(consistency, "to_device", mock.Mock(side_effect=InterruptedError))
    for group in (dist.group.WORLD, dist.new_group([0])):
        with pytest.raises(InterruptedError):
            consistency.check_ranks(Communicator(group), consistency.RankReport())
        assert consistency.to_device.call_args.args[1] == torch.device(device)
        assert torch.device(device) in group._device_types
