"""Trinity-RFT's real plugin loader, config, `train_step`, worker and loss, on CPU ranks in place of Ray's actors."""

import instruments.hosts.verl_environment  # noqa: F401

# isort: split
import asyncio
import os
import re
import shutil
from pathlib import Path

import peft
import pytest
from trinity.trainer.verl import monkey_patch
from trinity.trainer.verl import trainer as trainers
from trinity.utils.plugin_loader import load_plugins

from instruments.hosts.verl_run import save_model
from tests.integrations.trainers.comparing import assert_small, stock_model
from tests.integrations.trainers.trinity_drivers import COPY, experiences, new_trainer, switch_on
from tests.integrations.trainers.verl_updates import comparable, errors_of, gradients_of, messages, run_side, sizes_at
from tests.support.ranks import run_ranks
from vlkernels.cli.main import main
from vlkernels.cli.plugins import plugin_path
from vlkernels.frameworks.framework import Framework

LOSS_MODES = ("token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm", "seq-mean-token-mean")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    yield {name: save_model(tmp_path_factory.mktemp(name), text=name == "text") for name in ("video", "text")}
    COPY.unlink(missing_ok=True)


def updates(rank, on, folder, cp, modes, prompts, tokens, balance, pack_samples=None):
    if on:
        switch_on()
        os.environ["VLKERNELS_PACK_SAMPLES"] = pack_samples or ("4" if prompts > 4 else "")  # a pack for each group
    lines, trainer, found = messages(), new_trainer(folder, 4 * prompts, cp, tokens, balance=balance), {}
    for mode in modes:
        algorithm = trainer.algorithm_config
        algorithm.loss_agg_mode = algorithm.policy_loss_fn_args["loss_agg_mode"] = mode
        asyncio.run(trainer.prepare())
        with gradients_of(trainer.actor_rollout_wg.engine) as gradients:
            metrics = asyncio.run(trainer.train_step(experiences(trainer, prompts, 4)))
        found[mode] = gradients, {name: v for name, v in comparable(metrics).items() if "seqlen" not in name}
    return found, lines


@pytest.mark.parametrize(
    ("model", "replicas", "cp", "modes", "prompts", "tokens", "balance"),
    [
        ("video", 1, 1, LOSS_MODES, 2, 82, True),  # a row to a micro-batch, or Trinity mixes up their positions
        ("video", 2, 2, LOSS_MODES, 2, 82, True),
        ("text", 2, 2, LOSS_MODES[2:3], 4, 330, False),
        ("text", 2, 1, LOSS_MODES[:1], 4, 330, True),  # Trinity's defaults, with several rows in a micro-batch
        ("text", 2, 2, LOSS_MODES[2:], 6, 330, True),
    ],
)
def test_a_step_on_against_off(models, model, replicas, cp, modes, prompts, tokens, balance, record_property):
    (on, (line,)), *_ = run_side(True, replicas * cp, updates, models[model], cp, modes, prompts, tokens, balance)
    assert "vlkernels is on in Trinity-RFT's FSDP2 engine" in line and COPY.exists()
    (off, lines), *_ = run_side(False, replicas, updates, models[model], 1, modes, prompts, tokens, balance)
    assert not lines
    errors = [errors_of(mode, on[mode], off[mode]) for mode in modes]
    assert_small({name: error for part in errors for name, error in part.items()}, record_property)


@pytest.mark.slow
def test_groups_larger_than_a_pack_run_in_waves(models, record_property):
    """The driver regroups the rows, so the loss runs on the ranks that they came from."""
    case = models["text"], 1, LOSS_MODES[2:3], 4, 330, True
    (on, (line,)), *_ = run_side(True, 2, updates, *case, "2")
    (off, _), *_ = run_side(False, 2, updates, *case)
    assert "8 rows run as 1 pack" in line or "8 rows run as 2 packs" in line, "and not as four, of two rows each"
    assert_small(errors_of("waves", on[LOSS_MODES[2]], off[LOSS_MODES[2]]), record_property)


def generation(rank, folder, adapter):
    switch_on()
    trainer = new_trainer(folder, 128, lora=adapter)
    module = trainer.actor_rollout_wg.engine.module
    tokens, patches = sizes_at(module, "language_model.layers.0.input_layernorm"), sizes_at(module, "patch_embed")
    batch = experiences(trainer, 8, 16)
    asyncio.run(trainer.train_step(batch))
    return sum(tokens), sum(patches), sum(len(one.tokens) - one.prompt_length for one in batch), batch[0].prompt_length


def test_a_prompt_and_its_frozen_tower_run_once_after_the_scheduler(models, tmp_path):
    adapter = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    peft.get_peft_model(stock_model(models["video"]), adapter).save_pretrained(tmp_path)
    results = run_ranks(4, generation, models["video"], str(tmp_path))
    tokens, patches, (responses, *_), (prompt, *_) = zip(*results, strict=True)
    passes = 2  # the reference and the update
    assert (sum(tokens) / passes - responses) / prompt / 8 == pytest.approx(1, abs=0.01)
    assert sum(patches) == 8 * 24


def without_the_flag(rank):
    shutil.copy(plugin_path("trinity") / COPY.name, COPY)  # as Trinity does in a run that has the flag
    load_plugins()
    return trainers.TrinityActorRolloutRefWorker.__module__, trainers.VERLTrainer._balance_batch.__code__.co_filename


def test_the_copy_that_trinity_keeps_switches_nothing_on(models):
    assert run_ranks(1, without_the_flag) == [("trinity.trainer.verl.workers", trainers.__file__)]


def on_another_release(rank, lacks_hook):
    version = Framework.version
    Framework.version = property(lambda host: "0.7.0" if host.distribution == "trinity-rft" else version.fget(host))
    if lacks_hook:
        del monkey_patch.apply_monkey_patch
        with pytest.raises(SystemExit, match=r"apply_monkey_patch.*trinity-rft 0\.7\.0 lacks.* that work are 0\.6"):
            switch_on()
    else:
        with pytest.warns(UserWarning, match=r"trinity-rft 0\.7\.0 has not been tested"):
            switch_on()
    return trainers.TrinityActorRolloutRefWorker.__name__, hasattr(trainers.VERLTrainer._balance_batch, "__wrapped__")


def test_an_untested_release_warns_and_a_missing_hook_stops_before_any_change(models):
    assert run_ranks(1, on_another_release, False) == [("SharingWorker", True)]
    assert run_ranks(1, on_another_release, True) == [("TrinityActorRolloutRefWorker", False)]


def test_the_commands(capsys):
    assert main(["plugin-path", "trinity"]) == 0
    assert Path(capsys.readouterr().out.strip(), COPY.name).exists()
    assert main(["doctor", "--host", "trinity"]) == 0
    assert len(re.findall(r"hooks +(\d+) +\1 +ok", capsys.readouterr().out)) == 2
