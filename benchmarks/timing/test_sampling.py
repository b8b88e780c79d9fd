"""`sample_group` against stock `generate` on the demo's small model, and the 8B's decoding step."""

from contextlib import nullcontext
from copy import deepcopy
from time import perf_counter

import numpy as np
import pytest
import torch

import vlkernels as vlk
from benchmarks.timing.results import DEVICE, TOLERANCES, quantiles, relative_errors
from instruments.reference_workload import COMPLETION_TOKENS, GROUP, LORA_RANK, config_8b, random_model, reference_group
from vlkernels.backends.transformers.demo_models import with_lora
from vlkernels.generation.decoding import Decoder
from vlkernels.generation.kv_cache import KVCache
from vlkernels.models.small import small_model, small_processor


@pytest.fixture(scope="module")
def workload(sized):
    stock = small_model(small_processor()).to(DEVICE).eval()
    prompt = reference_group(sized(smoke=4, cpu=180, gpu=180), "cpu", grid=(10, 18), config=stock.config).prompt
    return stock, vlk.patch(deepcopy(stock)), {name: value.to(DEVICE) for name, value in prompt.items()}


@pytest.mark.parametrize("new_tokens", [14, COMPLETION_TOKENS])  # the demo's, and the reference workload's
def test_sample_group(new_tokens, workload, compare, sized, results, monkeypatch):
    stock, patched, prompt = workload
    tokens, kv_bytes, write = sized(smoke=2, cpu=new_tokens, gpu=new_tokens), {}, KVCache.write

    def noting_the_size(cache, *arguments):
        write(cache, *arguments)
        kv_bytes["vlkernels"] = cache.layers[0].nbytes * stock.config.text_config.num_hidden_layers

    def generate():
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP, "return_dict_in_generate": True}
        output = stock.generate(**prompt, max_new_tokens=tokens, **options)
        cache = output.get("past_key_values") or output["cache"]
        kv_bytes["stock"] = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)

    monkeypatch.setattr(KVCache, "write", noting_the_size)
    entries = {"vlkernels": lambda: lambda: vlk.sample_group(patched, prompt, GROUP, tokens), "stock": lambda: generate}
    if DEVICE.type == "cuda":
        entries["vlkernels eager"] = lambda: lambda: vlk.sample_group(patched, prompt, GROUP, tokens, cuda_graph=False)
    case = f"sampling, {prompt['input_ids'].numel():,} prompt tokens, {GROUP} x {tokens} new"
    compare(case, entries, "stock", rounds=3)
    print(f"KV cache: {kv_bytes['vlkernels'] / 2**20:.1f} MiB, stock {kv_bytes['stock'] / 2**20:.1f} MiB")

    greedy = stock.generate(**prompt, max_new_tokens=tokens, do_sample=False)[0, -tokens:]
    assert all(torch.equal(row, greedy) for row in vlk.sample_group(patched, prompt, 2, tokens, temperature=0).tokens)


@pytest.fixture(scope="module")
def adapted(sized):
    """The 8B with LoRA, and four encoded videos. A smoke run is small."""
    if sized(smoke=False, cpu=True, gpu=False):
        pytest.skip("a size for GPUs")
    if sized(smoke=False, gpu=True):
        model, sizes = random_model(config_8b(), "cuda"), {"frames": 180}
    else:
        model = small_model(small_processor()).to(DEVICE)
        sizes = {"frames": 4, "grid": (10, 18), "config": model.config}
    model = vlk.patch(with_lora(model, LORA_RANK).eval())
    return model, [vlk.encode_prompt(model, reference_group(pixels_device=DEVICE, **sizes).prompt) for _ in range(4)]


@pytest.mark.parametrize(
    ("groups", "lora", "graph"), [(1, True, True), (1, False, True), (4, True, True), (1, True, False)]
)
def test_8b_step(groups, lora, graph, adapted, results, sized, monkeypatch):
    """The time from one decoding step to the next, with the choice of tokens."""
    (model, prompts), starts, logits = adapted, [], Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda decoder: starts.append(perf_counter()) or logits(decoder))
    tokens = sized(smoke=3, gpu=COMPLETION_TOKENS if graph else 24)
    with nullcontext() if lora else model.disable_adapter():
        found = vlk.sample_groups(model, prompts[:groups], GROUP, tokens, stop_tokens=[], seed=0, cuda_graph=graph)
        with torch.no_grad():
            wanted = vlk.completion_logprobs(model, [prompts[groups - 1]], [found[-1].tokens])
    errors = relative_errors({"log-probs": torch.stack(found[-1].logprobs)}, {"log-probs": wanted})
    name = "vlkernels" + " without LoRA" * (not lora) + " eager" * (not graph)
    case = f"decoding step, {groups} x {GROUP} samples, {prompts[0]['input_ids'].numel():,} prompt tokens"
    results.add(case=case, name=name, seconds=quantiles(np.diff(starts)), rounds=len(starts) - 1, errors=errors)
    assert errors["log-probs"] <= sized(**TOLERANCES)
