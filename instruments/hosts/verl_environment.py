"""The CPU as verl's device. Import it before verl's engines, or name it in VERL_USE_EXTERNAL_MODULES."""

import os
from importlib.util import find_spec

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_AUTO_CONNECT="0",  # no call starts or joins a cluster by itself
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, Ray then takes the loopback address for its own
    WANDB_MODE="disabled",
    TORCHDYNAMO_DISABLE="1",
    USE_HUB_KERNELS="0",
    VERL_ENGINE_DEVICE="cuda",  # the engines are filed under it
)

import torch

for name in ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved", "empty_cache"):
    setattr(torch.cpu, name, lambda *_: 0)
torch.cpu.mem_get_info, torch.cpu.get_device_name = lambda *_: (0, 0), lambda *_: "CPU"
torch.Tensor.pin_memory = lambda self, *_, **__: self

if find_spec("verl.plugin"):  # since verl 0.9
    from verl.plugin.platform import set_platform
    from verl.plugin.platform.platform_cuda import PlatformCUDA

    class _Cpu(PlatformCUDA):
        device_name, device_module = "cpu", torch.cpu

        def current_device(self):
            return "cpu"

        def set_allocator_settings(self, settings):
            pass

    set_platform(_Cpu())
