"""What ms-swift's vLLM needs on a CPU, beyond the worker of the engines' tests."""

import json

import torch
from swift.arguments import RolloutArguments
from vllm import LLMEngine, ModelRegistry
from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration
from vllm.platforms import current_platform
from vllm.v1.sample.sampler import Sampler

from instruments.hosts.vllm_worker import Worker

ENGINE_OPTIONS = {
    "worker_cls": f"{Worker.__module__}.{Worker.__name__}",
    "compilation_config": {"custom_ops": ["none"]},
    "block_size": 32,
    "max_num_batched_tokens": 2048,  # a seeded request's chunked prefill crashes the CPU's runner
    "kv_cache_memory_bytes": 64 << 20,
}


def install():
    type(current_platform).is_sleep_mode_available = lambda *_: True  # the CPU's worker ignores sleep
    torch.cpu.memory_reserved = torch.cpu.memory_allocated = torch.cpu.empty_cache = lambda: 0
    sample = Sampler.sample

    def sample_text(*args, **kwargs):  # a random model often draws a placeholder, which ms-swift's own step dies of
        tokens, logprobs = sample(*args, **kwargs)
        return tokens % 256, logprobs

    Sampler.sample = sample_text
    # Or vLLM would start one more process, only to import the class.
    ModelRegistry.register_model(Qwen3VLForConditionalGeneration.__name__, Qwen3VLForConditionalGeneration)


def install_in_server(path):
    def note(frames):
        with open(path, "a") as file:
            print(json.dumps(frames), file=file)

    install()
    RolloutArguments._check_device_count = lambda _: None
    watch_frames(note)


def watch_frames(note):
    """Note the dtype of each video that the engine is handed, whether it is contiguous, and its address."""
    add_request = LLMEngine.add_request

    def watched(engine, name, inputs, *args, **kwargs):
        for frames, _ in inputs.get("multi_modal_data", {}).get("video", ()):
            note((str(frames.dtype), frames.is_contiguous(), frames.data_ptr()))
        return add_request(engine, name, inputs, *args, **kwargs)

    LLMEngine.add_request = watched
