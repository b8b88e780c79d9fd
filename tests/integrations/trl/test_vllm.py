"""Sampling with TRL's colocated vLLM, which is the real engine with the CPU's stand-ins."""

from instruments.hosts import engine_environment  # noqa: F401

# isort: split
import socket

from trl.generation import vllm_generation
from vllm import LLM, ModelRegistry
from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration

from tests.integrations.trl.runs import ours

ON_CPU = {
    "worker_cls": "instruments.hosts.vllm_worker.Worker",
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "block_size": 32,
    "kv_cache_memory_bytes": 64 << 20,
}


def test_the_engine_sees_the_videos_and_the_new_weights(files, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        monkeypatch.setenv("MASTER_PORT", str(probe.getsockname()[1]))
    ModelRegistry.register_model(Qwen3VLForConditionalGeneration.__name__, Qwen3VLForConditionalGeneration)
    monkeypatch.setattr(vllm_generation, "LLM", lambda **options: LLM(**options | ON_CPU))
    engine = {"use_vllm": True, "vllm_max_model_length": 512, "top_k": 0, "max_steps": 2}
    engine["generation_kwargs"] = {"logit_bias": None}  # TRL's ban on one token would move the others' log-probs
    run = ours(files, with_lora=True, **engine)
    llm = run.trainer.vllm_generation.llm._llm
    generate, groups = llm.generate, []
    llm.generate = lambda *call, **options: groups.extend(one.n for one in call[1]) or generate(*call, **options)
    run.trainer.train()

    assert groups == [4] * 4, "one request for each group; the last is of text"
    assert len({tuple(ids) for ids in run.completions[0][:4]}) > 1
    for step in run.logs[:2]:  # between the engine's log-probs and the trainer's
        assert step["sampling/sampling_logp_difference/max"] < 1e-4
        assert step["grad_norm"] > 0.1
