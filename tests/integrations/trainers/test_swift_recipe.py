"""The launch for 180 frames that docs/ms-swift.md gives, at small sizes, with a reward in the user's own plugin."""

import json
import os
import subprocess
import sys

import pytest

from instruments.hosts import swift_run
from tests.integrations.trainers.comparing import assert_small, differences
from tests.support.ranks import run_ranks
from vlkernels.cli.plugins import plugin_path
from vlkernels.packing.tokens import FEATURE, TEXT

RECIPE = {
    "tuner_type": "lora",
    "lora_rank": 32,
    "save_safetensors": True,
    "save_steps": 100,
    "context_parallel_size": 1,
    "tensor_model_parallel_size": 2,
    "pipeline_model_parallel_size": 2,
    "sequence_parallel": True,
    "padding_free": True,
    "recompute_granularity": "selective",
    "micro_batch_size": 1,
    "steps_per_generation": 4,
    "reward_funcs": "mine",
    "vllm_gpu_memory_utilization": 0.3,
    "vllm_max_model_len": 18384,
}
# Every prompt is much longer than its completions, as with real video, or a pipeline would have a group split.
SIZES = {"num_generations": 4, "global_batch_size": 4, "system": "Look-closely." * 12}
ONE_RANK = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}
OWN_PLUGIN = """
from swift.rewards import orms
orms["mine"] = type("Mine", (orms["sum_of_ids"],), {})
"""


def as_python_reads(words):
    """Return a command line as a script of this environment finds it."""
    command = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))", *words]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def one_update(_, folder, flags, plugins):
    os.environ["MAX_PIXELS"] = "501760"
    words_of, repeated = swift_run.words_of, [word for file in plugins for word in ("--external_plugins", str(file))]
    swift_run.words_of = lambda flags: as_python_reads([*repeated[:2], *words_of(flags), *repeated[2:]])
    run = swift_run.Run(folder, plugin=False, **flags)
    before = run.weights()
    run.step()
    packs = dict.fromkeys(batch["pack"] for batch in run.micro_batches() if "pack" in batch)
    video_tokens = [int((pack.packed.pack.tokens[:, FEATURE] != TEXT).sum()) for pack in packs]
    return {name: weight - before[name] for name, weight in run.weights().items()}, video_tokens


@pytest.mark.parametrize(("ranks", "layout"), [(1, ONE_RANK), (4, {})], ids=["ours first", "ours last, TP2 SP PP2"])
def test_on_against_off_beside_the_users_plugin(files, tmp_path, ranks, layout, record_property):
    (own := tmp_path / "plugin.py").write_text(OWN_PLUGIN)
    flags = RECIPE | SIZES | layout | {"model": files["dense"], "dataset": files["videos"]}
    both = [plugin_path("swift"), own] if ranks == 1 else [own, plugin_path("swift")]
    (ours, video_tokens), (stock, packs) = (run_ranks(ranks, one_update, tmp_path, flags, x)[0] for x in (both, [own]))
    assert_small(differences(ours, stock), record_property)
    assert video_tokens == [40, 24, 24, 4] and not packs  # each group's video once
