"""verl's real schedulers in front of its real workers, and what the plugin leaves to verl."""

import instruments.hosts.verl_environment  # noqa: F401

# isort: split
import re
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from verl import DataProto
from verl.experimental.agent_loop import AgentLoopManager
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.trainer.ppo.v1 import PPOTrainerSync
from verl.utils import tensordict_utils as tu
from verl.workers.engine import BaseEngine, EngineRegistry
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.engine_workers import ActorRolloutRefWorker

from instruments.hosts.verl_run import as_ray_would, batch_of, group_rows, new_worker, save_model, switch_on
from tests.integrations.trainers.comparing import assert_small
from tests.integrations.trainers.verl_drivers import GROUP, balanced, driver, queued
from tests.integrations.trainers.verl_updates import errors_of, messages, sizes_at, update
from tests.integrations.vision_spans import assert_only_a_sampled_span_is_text
from tests.support.ranks import run_ranks
from vlkernels.cli.main import main
from vlkernels.frameworks.framework import Framework
from vlkernels.training.balancing import PackLimits
from vlkernels.training.verl_engine.engine import Actor
from vlkernels.training.verl_engine.origins import ORIGINS
from vlkernels.training.verl_engine.rows import read_samples

LORA = {"lora_rank": 4, "exclude_modules": ".*visual.*"}
PROMPTS, FIRST_LAYER = 8, "language_model.layers.0.input_layernorm"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("verl"))


def orders(rows, mini_batch):
    """From the trainer, and from the legacy one."""
    flag = f"actor_rollout_ref.actor.ppo_mini_batch_size={mini_batch}"
    order = [
        row["row"] for row in balanced(driver(PPOTrainerSync, flag), [row | {"row": n} for n, row in enumerate(rows)])
    ]
    prompts, responses = (torch.tensor([len(row[name]) for row in rows])[:, None] for name in ("prompts", "responses"))
    real = torch.cat([torch.arange(100).flip(0) < prompts, torch.arange(20) < responses], 1).long()
    columns = {"attention_mask": real, "responses": real[:, 100:], "row": torch.arange(len(rows))}
    batch = DataProto.from_single_dict(columns | {"uid": np.array([row["uid"] for row in rows], dtype=object)})
    driver(RayPPOTrainer, flag)._balance_batch(batch, {})
    return order, batch.batch["row"].tolist()


def generation(rank, folder, mini_batch):
    switch_on()
    lines, worker = messages(), new_worker(folder, model=LORA, param_offload=True)
    tokens, patches = sizes_at(worker.engine.module, FIRST_LAYER), sizes_at(worker.engine.module, "patch_embed")
    rows = [row for prompt in range(PROMPTS) for row in group_rows(worker.model_config, prompt, GROUP, frames=2)]
    rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]  # as they finish
    order, legacy_order = orders(rows, mini_batch)
    mine = np.split(np.array(order), 4)[rank]

    def batch(**settings):  # with pixels of its own, as each call has under Ray
        return batch_of(deepcopy([rows[row] for row in mine]), worker, **settings)

    worker.infer_batch(batch(compute_loss=False))
    worker.infer_batch(batch(compute_loss=False, no_lora_adapter=True))
    tokens.clear()
    worker.train_mini_batch(batch(num_mini_batch=PROMPTS // mini_batch))
    prompt_tokens = sum(tokens) - sum(len(rows[row]["responses"]) for row in mine)
    first = sum(patches)
    worker.infer_batch(batch(compute_loss=False))
    legacy_groups = {rows[row]["uid"] for row in np.split(np.array(legacy_order), 4)[rank]}
    return prompt_tokens / len(rows[0]["prompts"]), (first / 24, sum(patches) / 24), len(legacy_groups), lines


def test_a_prompt_and_its_frozen_tower_run_once_after_the_scheduler(folder):
    prompt_runs, tower_runs, legacy_groups, lines = zip(*run_ranks(4, generation, folder, PROMPTS), strict=True)
    assert sum(prompt_runs) / PROMPTS == pytest.approx(1, abs=0.01)
    assert set(tower_runs) == {(2, 4)}  # for each rank's two videos; and again in the next generation
    assert set(legacy_groups) == {2}
    assert re.fullmatch(r"vlkernels is on in verl's FSDP2 engine: \d+ rows run as \d packs?, and sharing .*", *lines[0])
    assert not any(lines[1:])


def slowest_of_four(rank):
    """For each loss: whether the rows were regrouped, and the slowest rank's tokens over those of verl's own order."""
    lengths = np.random.default_rng(0).lognormal(7, 0.7, (8, GROUP)).astype(int)
    rows = [
        {"uid": f"group{uid}", "prompts": range(100), "input_ids": range(100 + length)}
        for uid, group in enumerate(lengths)
        for length in group
    ]

    def dealt(mode):
        flags = "use_dynamic_bsz=True", "ppo_mini_batch_size=8", f"loss_agg_mode={mode}"
        trainer = driver(PPOTrainerSync, *(f"actor_rollout_ref.actor.{flag}" for flag in flags))
        actor = Actor(has_dropout=False, has_balance_loss=False, may_weigh_rows=True, limits=PackLimits(16_000))
        trainer.actor_rollout_wg = SimpleNamespace(
            _dispatch_info={"actor": [0, 1, 2, 3]}, execute_func_rank_zero=lambda _: actor
        )
        order = balanced(trainer, rows)
        return [order[start : start + 2 * GROUP] for start in range(0, len(rows), 2 * GROUP)]

    def tokens(part):
        return sum(len(row["input_ids"]) for row in part)

    stock, found = max(map(tokens, dealt("token-mean"))), {}
    switch_on()
    for mode in ("token-mean", "seq-mean-token-sum-norm"):
        parts = dealt(mode)
        shared = (tokens(part) - 100 * (len(part) - len({row["uid"] for row in part})) for part in parts)
        found[mode] = ORIGINS in parts[0][0], max(shared) / stock
    return found


def test_short_prompts_are_regrouped_only_if_no_row_then_runs_twice():
    ((weighed, cached),) = (found.values() for found in run_ranks(1, slowest_of_four))
    assert weighed[0] and weighed[1] < 0.96
    assert not cached[0] and cached[1] <= 1


def split_groups(rank, folder):
    switch_on()
    lines, worker = messages(), new_worker(folder)
    rows = [group_rows(worker.model_config, prompt, 1)[0] for prompt in range(2)]
    for _ in range(2):
        worker.train_mini_batch(batch_of(rows, worker))
    return lines


def test_split_groups_are_reported_once_with_the_cure(folder):
    ((_, warning),) = run_ranks(1, split_groups, folder)
    assert "the groups arrive split" in warning and "actor.shuffle=False" in warning


def unserved(rank, on, folder, options, settings):
    if on:
        switch_on()
    offloaded = []  # verl's own needs a GPU's streams
    transformer_impl.enable_activation_offloading = lambda module, *rest: offloaded.append(
        (type(module).__name__, rest)
    )
    lines, worker = messages(), new_worker(folder, **options)
    result = update(worker, batch_of(group_rows(worker.model_config, 0, 2), worker, **settings))
    forwards = {name: module.forward.__module__ for name, module in worker.engine.module.named_modules()}
    return result, lines, (offloaded, forwards)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"calculate_sum_pi_squared": True}, "not shared, because calculate_sum_pi_squared is set"),
        ({}, "is on in verl"),
    ],
)
def test_an_option_of_verls_gives_verls_update(folder, settings, said, record_property):
    options = {"model": {"enable_activation_offload": True}}
    ((got, (line,), set_up),) = run_ranks(1, unserved, True, folder, options, settings)
    ((wanted, _, stock_set_up),) = run_ranks(1, unserved, False, folder, options, settings)
    assert said in line and stock_set_up[0] and (set_up == stock_set_up) == bool(settings)
    assert_small(errors_of("", got, wanted), record_property)


def started(rank, folder, flags):
    """Build verl's outer worker, then an engine, and then the manager of the agent loops, as its trainer does."""
    switch_on()
    from vlkernels.integrations.verl import agent_loop

    as_ray_would()
    lines, trainer = messages(), driver(PPOTrainerSync, "actor_rollout_ref.actor.strategy=fsdp2", *flags)
    agent_loop._trainers.add(trainer)
    ActorRolloutRefWorker(trainer.config.actor_rollout_ref, "actor", trainer.config.distillation)
    engine, manager = new_worker(folder).engine, AgentLoopManager(trainer.config, None)
    return lines, type(engine.module).forward.__module__, manager.config == trainer.config


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["actor_rollout_ref.actor.calculate_sum_pi_squared=True"], "actor.calculate_sum_pi_squared is set"),
        (["distillation.enabled=True", "distillation.distillation_loss.loss_mode=forward_kl_topk"], "forward_kl_topk"),
    ],
)
def test_a_setting_that_needs_logits_is_named_at_start_up_and_leaves_verl_stock(folder, flags, reason):
    (((line,), forward, loops_share),) = run_ranks(1, started, folder, flags)
    assert "prompts are not shared" in line and reason in line and forward.startswith("verl.") and not loops_share


@pytest.mark.parametrize(
    "is_padded", [False, True], ids=["verl's rows", "the padded rows of Trinity and the legacy trainer"]
)
def test_a_vision_span_without_pixels_is_text_only_if_the_policy_sampled_it(is_padded):
    def read(store, ids, mask):
        data = {"input_ids": tu.nested_tensor_from_tensor_list([ids]), "attention_mask": torch.ones_like(ids)[None]}
        data["loss_mask"] = mask[None, 3:] if is_padded else tu.nested_tensor_from_tensor_list([mask[3:]])
        return read_samples(tu.get_tensordict(data), store, with_positions=False)[0]

    assert_only_a_sampled_span_is_text(read)


def under_fsdp1(rank, folder):
    switch_on()
    transformer_impl.FSDPEngine.initialize = lambda _: None  # FSDP1 needs an accelerator
    lines, engine = messages(), new_worker(folder, "fsdp").engine
    rows = [{"uid": f"group{row // GROUP}", "prompts": [0] * 9, "input_ids": [0] * (10 + row)} for row in range(32)][
        ::-1
    ]
    trainer = driver(PPOTrainerSync, "actor_rollout_ref.actor.ppo_mini_batch_size=2")
    stock = PPOTrainerSync._balance_batch.__wrapped__(trainer, queued(rows), {})
    return type(engine).__name__, trainer._balance_batch(queued(rows), {}).keys == stock.keys, lines


def test_fsdp1_stays_stock_and_hears_which_flag_to_change(folder):
    (engine, same_order, (line,)), _ = run_ranks(2, under_fsdp1, folder)
    assert engine == "FSDPEngineWithLMHead" and same_order
    assert "FSDP1" in line and "actor_rollout_ref.actor.strategy=fsdp2" in line


def old_passes(rank, folder, cases):
    def old_pass(*_):
        raise LookupError

    switch_on()
    worker, ran = new_worker(folder), []
    for flags in cases:
        trainer = driver(
            PPOTrainerSync, "actor_rollout_ref.actor.ppo_mini_batch_size=1", "algorithm.adv_estimator=grpo"
        )
        trainer.config.merge_with_dotlist(flags)
        trainer.actor_rollout_wg.compute_log_prob = old_pass
        try:
            trainer._compute_old_log_prob(queued(group_rows(worker.model_config, 0, GROUP, frames=0)), {})
            ran.append(False)
        except LookupError:
            ran.append(True)
    return ran


def test_the_old_pass_stays_wherever_it_matters(folder):
    """`test_verl_launch.py` compares a run that leaves it out."""
    flags = [f"actor_rollout_ref.{flag}" for flag in ("actor.ppo_epochs=2", "actor.shuffle=True", "rollout.n=8")]
    flags += ["algorithm.use_kl_in_reward=True", "algorithm.adv_estimator=optimal_token_baseline"]
    flags += [f"algorithm.rollout_correction.{flag}" for flag in ("rollout_is=token", "rollout_rs=token_k1")]
    flags += ["trainer.critic_warmup=2"]
    assert run_ranks(1, old_passes, folder, [[], *([flag] for flag in flags)]) == [[False] + [True] * len(flags)]


def recalled(rank, folder, options):
    switch_on()
    worker = new_worker(folder, **options)
    rows = [row for prompt in range(2) for row in group_rows(worker.model_config, prompt, 3, frames=2)]
    wanted = worker.infer_batch(batch_of(rows, worker, compute_loss=False))
    worker.train_mini_batch(batch_of(rows, worker, vlkernels_is_old_pass=True, calculate_entropy=False))
    got = worker.infer_batch(batch_of(rows, worker, compute_loss=False, vlkernels_recall=True))
    return {name: (got[name].values() - wanted[name].values()).abs().max().item() for name in ("log_probs", "entropy")}


def test_the_update_answers_the_old_pass_in_the_order_of_the_rows(folder, record_property):
    options = {"use_dynamic_bsz": True, "max_token_len_per_gpu": 200, "infer_max_token_len_per_gpu": 300}
    assert_small(*run_ranks(1, recalled, folder, options), record_property)


def patched_things():
    things = EngineRegistry.new, BaseEngine.train_batch, PPOTrainerSync._balance_batch, RayPPOTrainer._balance_batch
    return [thing for thing in things if thing.__globals__["__name__"].startswith("vlkernels")]


def on_another_release(rank, lacks_hook):
    version = Framework.version
    Framework.version = property(lambda host: "0.10.0" if host.distribution == "verl" else version.fget(host))
    assert not patched_things()
    if lacks_hook:
        del transformer_impl.prepare_micro_batches
        with pytest.raises(SystemExit, match=r"prepare_micro_batches.*verl 0\.10\.0 lacks.* that work are 0\.9"):
            switch_on()
    else:
        with pytest.warns(UserWarning, match=r"verl 0\.10\.0 has not been tested"):
            switch_on()
    return len(patched_things())


def test_an_untested_release_warns_and_a_missing_hook_stops_before_any_change():
    assert run_ranks(1, on_another_release, False) == [4]
    assert run_ranks(1, on_another_release, True) == [0]


def test_the_doctor_finds_every_hook(capsys):
    assert main(["doctor", "--host", "verl"]) == 0
    assert re.search(r"verl hooks +(\d+) +\1 +ok", shown := capsys.readouterr().out)
    assert "uv run --frozen" in shown and "VERL_USE_UV=0" in shown
