"""`sample_group` against stock `generate` with `num_return_sequences`, on the demo's small model and the 8B."""

from copy import deepcopy

import pytest
import torch

import vlkernels as vlk
from benchmarks.timing.results import DEVICE, TOLERANCES, relative_errors
from instruments.reference_workload import COMPLETION_TOKENS, GROUP, config_8b, random_model, reference_group
from vlkernels.backends.transformers.reference import stock_logprobs
from vlkernels.generation.group_cache import GroupCache
from vlkernels.models.small import small_model, small_processor


@pytest.fixture(scope="module")
def workload(sized):
    stock = small_model(small_processor()).to(DEVICE).eval()
    prompt = reference_group(sized(smoke=4, cpu=180, gpu=180), "cpu", grid=(10, 18), config=stock.config).prompt
    return stock, vlk.patch(deepcopy(stock)), {name: value.to(DEVICE) for name, value in prompt.items()}


@pytest.mark.parametrize("new_tokens", [14, COMPLETION_TOKENS])  # the demo's, and the reference workload's
def test_sample_group(new_tokens, workload, compare, sized, results, monkeypatch):
    stock, patched, prompt = workload
    tokens, kv_bytes, write = sized(smoke=2, cpu=new_tokens, gpu=new_tokens), {}, GroupCache.write_prompt

    def noting_the_size(cache, *arguments):
        write(cache, *arguments)
        kv_bytes["vlkernels"] = sum(layer.nbytes for layer in cache.layers.values())

    def generate():
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP, "return_dict_in_generate": True}
        output = stock.generate(**prompt, max_new_tokens=tokens, **options)
        cache = output.get("past_key_values") or output["cache"]
        kv_bytes["stock"] = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)

    monkeypatch.setattr(GroupCache, "write_prompt", noting_the_size)
    entries = {"vlkernels": lambda: lambda: vlk.sample_group(patched, prompt, GROUP, tokens), "stock": lambda: generate}
    if DEVICE.type == "cuda":
        entries["vlkernels eager"] = lambda: lambda: vlk.sample_group(patched, prompt, GROUP, tokens, cuda_graph=False)
    case = f"sampling, {prompt['input_ids'].numel():,} prompt tokens, {GROUP} x {tokens} new"
    compare(case, entries, "stock", rounds=2)
    print(f"KV cache: {kv_bytes['vlkernels'] / 2**20:.1f} MiB, stock {kv_bytes['stock'] / 2**20:.1f} MiB")

    greedy = stock.generate(**prompt, max_new_tokens=tokens, do_sample=False)[0, -tokens:]
    assert all(torch.equal(row, greedy) for row in vlk.sample_group(patched, prompt, 2, tokens, temperature=0).tokens)


def test_8b(compare, sized):
    """Stock samples a quarter of the group, since 16 copies of the prompt's KV take 94 GiB. A smoke run is small."""
    if sized(smoke=False, cpu=True, gpu=False):
        pytest.skip("a size for GPUs")
    if sized(smoke=False, gpu=True):
        model, prompt = random_model(config_8b(), "cuda").eval(), reference_group(180, "cpu").prompt
    else:
        model = small_model(small_processor()).to(DEVICE).eval()
        prompt = reference_group(4, "cpu", grid=(10, 18), config=model.config).prompt
    prompt, tokens = {name: value.to(DEVICE) for name, value in prompt.items()}, sized(smoke=2, gpu=COMPLETION_TOKENS)
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP // 4, "max_new_tokens": tokens}
    groups = []
    entries = {
        "vlkernels": lambda: lambda: groups.append(vlk.sample_group(vlk.patch(model), prompt, GROUP, tokens, seed=0)),
        "stock": lambda: lambda: vlk.unpatch(model).generate(**prompt, **options),
    }
    case = f"sampling, {sized(smoke='small model', gpu='8B')}, {prompt['input_ids'].numel():,} prompt tokens"
    compare(f"{case}, {GROUP} x {tokens} new", entries, "stock", rounds=1, scales={"stock": 4})

    # In bf16 two greedy runs part at the first near tie, so the stock model scores what was sampled.
    with torch.no_grad():
        wanted = stock_logprobs(vlk.unpatch(model), prompt, groups[-1].tokens[0])
    (error,) = relative_errors({"": groups[-1].logprobs[0]}, {"": wanted}).values()
    assert error <= sized(**TOLERANCES)
