"""Imported before any framework, in the test process and in the server that forks the ranks."""

import os

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1",
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    MASTER_ADDR="127.0.0.1",
    RAY_USAGE_STATS_ENABLED="0",
    WANDB_MODE="disabled",
    USE_HF="1",  # ms-swift then leaves ModelScope alone
    TORCHDYNAMO_DISABLE="1",  # Megatron's fused activations are torch.compile
)

import megatron.core  # noqa: F401

from instruments.hosts import cuda_stand_ins, engine_stand_ins

cuda_stand_ins.install(os.environ.get("STAND_IN_DEVICE", "cpu"))
engine_stand_ins.install()
