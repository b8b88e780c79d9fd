"""Real engines with spawned workers, and their comparison with Transformers in fp32."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch
from safetensors.torch import save_file
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.model_executor.models.qwen2_5_vl import Qwen2_5_VLForConditionalGeneration
from vllm.model_executor.models.qwen3_5 import Qwen3_5ForConditionalGeneration
from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration
from vllm.model_executor.models.qwen3_vl_moe import Qwen3VLMoeForConditionalGeneration

import vlkernels as vlk
from tests.support.models import processor
from vlkernels.backends.transformers.reference import stock_logprobs
from vlkernels.integrations import vllm as plugin
from vlkernels.models.small import small_model

PAIR_PATCHES, CHUNK, QUESTION = 24, 200, "What happens?"

# Or vLLM would start one more process for each class, only to import it.
for kind in (
    Qwen2_5_VLForConditionalGeneration,
    Qwen3VLForConditionalGeneration,
    Qwen3VLMoeForConditionalGeneration,
    Qwen3_5ForConditionalGeneration,
):
    ModelRegistry.register_model(kind.__name__, kind)


@dataclass
class Engine:
    llm: LLM
    model: torch.nn.Module

    def generate(self, requests, n=4, tokens=4):
        """vLLM's outputs, and what each worker saw meanwhile."""
        self.llm.collective_rpc("seen")
        sampling = SamplingParams(
            n=n, max_tokens=tokens, logprobs=0, ignore_eos=True, allowed_token_ids=list(range(256))
        )
        return self.llm.generate(requests, sampling, use_tqdm=False), self.llm.collective_rpc("seen")

    def assert_matches_transformers(self, output, trainer_prompt):
        assert output.prompt_token_ids == trainer_prompt["input_ids"][0].tolist()
        for sample in output.outputs:
            with torch.no_grad():
                expected = stock_logprobs(self.model, trainer_prompt, torch.tensor(sample.token_ids))
            print(f"largest log-prob error {(logprobs_of(sample) - expected).abs().max():.1e}")
            torch.testing.assert_close(logprobs_of(sample), expected, atol=1e-4, rtol=0)


def logprobs_of(sample):
    return torch.tensor([step[token].logprob for step, token in zip(sample.logprobs, sample.token_ids, strict=True)])


@contextmanager
def engine_for(folder, experts=0, model=None, using=None, **options):
    model = (model or small_model(processor(), experts=experts, norm_topk_prob=True)).eval()  # as the published MoE
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    published = {name: (w.mT if ".experts." in name else w).contiguous() for name, w in model.state_dict().items()}
    save_file(published, f"{folder}/model.safetensors")
    (using or processor()).save_pretrained(folder)
    llm = LLM(
        str(folder),
        worker_cls="instruments.hosts.vllm_worker.Worker",
        dtype="float32",
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        max_model_len=4096,
        max_num_batched_tokens=512,
        max_num_seqs=12,
        block_size=32,
        enable_chunked_prefill=True,
        enable_prefix_caching=True,
        kv_cache_memory_bytes=64 << 20,
        **options,
    )
    try:
        llm.collective_rpc("watch")
        yield Engine(llm, model)
    finally:
        llm.llm_engine.engine_core.shutdown()


def both_prompts(video, text=QUESTION, **options):
    return plugin.video_request(processor(), text, video, **options), vlk.video_prompt(
        processor(), text, video, **options
    )
