"""vLLM's own tower, outside an engine."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.qwen2_5_vl import Qwen2_5_VisionTransformer
from vllm.model_executor.models.qwen3_vl import Qwen3_VisionTransformer


@contextmanager
def one_rank() -> Iterator[None]:
    """What vLLM's layers need around them when there is no engine."""
    config = VllmConfig()
    config.compilation_config.custom_ops = ["none"]
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        try:
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def new_tower(config: Any) -> Any:
    kind = Qwen2_5_VisionTransformer if config.model_type == "qwen2_5_vl" else Qwen3_VisionTransformer
    tower = kind(config.vision_config)
    for module in tower.modules():
        if isinstance(module, LinearBase):
            module.cpu_linear = torch.nn.functional.linear  # vLLM's weight loader would choose one
    return tower
