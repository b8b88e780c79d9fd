"""The variables and host checks that the engine plugins share, and their chunking. No engine is needed."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import run_ranks
from vlkernels import chat_prompt
from vlkernels.frameworks import environment
from vlkernels.frameworks.framework import Framework
from vlkernels.generation.engine_tower import encode_across_ranks, encode_in_chunks
from vlkernels.integrations import sglang, vllm
from vlkernels.models.small import small_processor

GRIDS = [[7, 2, 4], [1, 6, 6], [1, 2, 2], [3, 4, 4]]


@pytest.mark.parametrize(("value", "expected"), [("", False), ("0", False), ("1", True), (" True", True)])
def test_the_switch(monkeypatch, value, expected):
    monkeypatch.setenv("VLKERNELS_ENABLE", value)
    assert environment.enabled() is expected


@pytest.mark.parametrize(("plugin", "error"), [(vllm, ValueError), (sglang, SystemExit)])
@pytest.mark.parametrize(
    ("name", "value"), [("VLKERNELS_ENABLE", "2"), *(("VLKERNELS_VISION_CHUNK", bad) for bad in ("0", "8k", "1.5"))]
)
def test_a_bad_value_is_refused_by_name(monkeypatch, plugin, error, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(error, match=f"{name} must be .*, got '{value}'"):
        plugin.register()


def test_a_host_warns_of_an_untested_version_and_names_a_missing_hook():
    major = torch.__version__.partition(".")[0]
    Framework("torch", ("0.4", major)).warn_if_untested()
    old = Framework("torch", ("0.4", f"{major}.1"))
    with pytest.warns(UserWarning, match=r"vlkernels: torch .* has not been tested.* 0\.4"):
        old.warn_if_untested()
    assert old.require("torch.nn.Linear.forward(self, input)") == [torch.nn.Linear.forward]
    for hook in ("torch.nn.Linear.gone", "absent_package.function", "torch.nn.Linear.forward"):
        with pytest.raises(ImportError, match=rf"needs {hook}.* that work are 0\.4"):
            old.require(f"{hook}(self, x)")


class Tower:
    """Each token is the sum of its patches, less the mean of its frame pair."""

    spatial_merge_size, hidden_size, out_hidden_size, dtype, device = 2, 8, 3, torch.float32, "cpu"

    def __init__(self):
        self.calls = []

    def __call__(self, pixels, grids):
        self.calls.append(len(pixels))
        pairs = pixels.split([rows * columns for count, rows, columns in grids for _ in range(count)])
        return torch.cat([pair - pair.mean(0) for pair in pairs]).unflatten(0, (-1, 4)).sum(1)


def pixels():
    return torch.randn(144, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("budget", "calls"), [(1, [8] * 7 + [36, 4, 16, 16, 16]), (50, [48, 48, 48]), (144, [144])])
def test_chunks_hold_whole_pairs_of_any_clips(budget, calls):
    tower = Tower()
    assert torch.equal(encode_in_chunks(tower, pixels(), GRIDS, budget), Tower()(pixels(), GRIDS))
    assert tower.calls == calls
    with pytest.raises(ValueError, match=r"got 143 patches, but their grids .* give 144"):
        encode_in_chunks(tower, pixels()[1:], GRIDS, budget)


def _dealt(rank):
    tower, ranks = Tower(), SimpleNamespace(rank_in_group=rank, world_size=3, broadcast=dist.broadcast)
    assert torch.equal(encode_across_ranks(tower, pixels(), GRIDS, 20, ranks), Tower()(pixels(), GRIDS))
    return sum(tower.calls)


def test_three_ranks_share_mixed_clips_and_all_get_the_whole_output():
    shares = run_ranks(3, _dealt)
    assert sum(shares) == 144
    assert min(shares) >= 36


def test_a_request_that_vllm_would_tokenise_otherwise_is_refused():
    processor, frames = small_processor(), torch.zeros((4, 3, 64, 64), dtype=torch.uint8)
    processor.tokenizer.add_tokens([" <0"])  # Qwen's joins a space to the bracket of a timestamp likewise

    def request(text):
        content = [{"type": "text", "text": text}, {"type": "video", "video": frames}]
        return vllm.video_request(processor, chat_prompt(processor, [{"role": "user", "content": content}]))

    assert request("Watch:\n")["prompt_token_ids"].count(processor.video_token_id) == 1
    with pytest.raises(ValueError, match="end that text with a newline"):
        request("Watch: ")
