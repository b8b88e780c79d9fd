"""A row's weight in verl's loss, with the switch on against off: verl's balancing, then its workers, at DP2."""

import instruments.hosts.verl_environment  # noqa: F401

# isort: split
import os
from functools import partial

import pytest
from verl.trainer.ppo.v1 import PPOTrainerSync
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.utils.losses import ppo_loss

from instruments.hosts import absent_packages
from instruments.hosts.verl_run import batch_of, group_rows, new_worker, save_model, switch_on
from tests.integrations.trainers.comparing import assert_small
from tests.integrations.trainers.verl_drivers import balanced, driver
from tests.integrations.trainers.verl_updates import errors_of, messages, run_side, update

PROMPTS, GROUP = 4, 4
PAIRS, BY_TOKENS = "ppo_micro_batch_size_per_gpu=2", "use_dynamic_bsz=True ppo_max_token_len_per_gpu=330"
# The actor's flags, and the most groups that a rank may then have.
CASES = {
    "the default loss": (PAIRS, 2),
    "two mini-batches": (f"{BY_TOKENS} ppo_mini_batch_size=2", 4),
    "a norm by the longest response": (f"{BY_TOKENS} loss_agg_mode=seq-mean-token-sum-norm", 2),
    "a choice among a micro-batch's tokens": (f"{PAIRS} policy_loss.loss_mode=kl_cov policy_loss.kl_cov_ratio=0.3", 2),
    "a mean of means, shuffled": (f"{PAIRS} loss_agg_mode=seq-mean-token-sum-norm shuffle=True", 2),
    "shuffled mini-batches": (f"{PAIRS} ppo_mini_batch_size=2 shuffle=True", 4),
}
MEGATRON = {"strategy": "megatron"}
MEANS_OF_MEANS = ("actor/pg_clipfrac", "actor/pg_clipfrac_lower", "actor/ppo_kl")


def updates(rank, on, folder, cases, options):
    if on:
        switch_on()
        os.environ["VLKERNELS_PACK_SAMPLES"] = str(GROUP)  # so that a rank has several packs
    if options:
        absent_packages.install()
    lines, worker, found = messages(), new_worker(folder, **options), {}
    rows = [
        row for uid in (1, 20, 3, 400) for row in group_rows(worker.model_config, uid, GROUP)
    ]  # longer with more digits
    for case in cases:
        flags = f"ppo_mini_batch_size={PROMPTS} {CASES[case][0]}".split()
        trainer = driver(
            PPOTrainerSync, f"actor_rollout_ref.rollout.n={GROUP}", *(f"actor_rollout_ref.actor.{f}" for f in flags)
        )
        actor = omega_conf_to_dataclass(trainer.config.actor_rollout_ref.actor)
        worker.set_loss_fn(partial(ppo_loss, config=actor))
        mine = balanced(trainer, rows)[rank * len(rows) // 2 :][: len(rows) // 2]
        settings = {
            "use_dynamic_bsz": actor.use_dynamic_bsz,
            "micro_batch_size_per_gpu": actor.ppo_micro_batch_size_per_gpu,
            "max_token_len_per_gpu": actor.ppo_max_token_len_per_gpu,
            "num_mini_batch": PROMPTS // actor.ppo_mini_batch_size,
            "global_batch_size": actor.ppo_mini_batch_size * GROUP,
            "dataloader_kwargs": {"shuffle": actor.shuffle},
        }
        gradients, metrics = update(worker, batch_of(mine, worker, **settings))
        if "seq-mean-token-sum-norm" not in actor.loss_agg_mode:
            metrics = {name: value for name, value in metrics.items() if name not in MEANS_OF_MEANS}
        found[case] = (gradients, metrics), len({row["uid"] for row in mine})
    return found, lines


def compare(folder, cases, options, record_property):
    """Return the most groups on a rank in each case, and what the first rank logged."""
    on, off = (run_side(switch, 2, updates, folder, cases, options) for switch in (True, False))
    errors = {}
    for case in cases:
        errors |= errors_of(case, on[0][0][case][0], off[0][0][case][0])
        assert off[0][0][case][1] > 2  # verl scatters the groups
    assert_small(errors, record_property)
    return {case: max(found[case][1] for found, _ in on) for case in cases}, on[0][1]


def test_fsdp2(tmp_path, record_property):
    groups, lines = compare(save_model(tmp_path, text=True), list(CASES), {}, record_property)
    assert all(groups[case] <= most for case, (_, most) in CASES.items())
    assert "vlkernels is on" in lines[0] and "because actor.shuffle draws the mini-batches" in lines[-1]


@pytest.mark.slow
def test_megatron(tmp_path, record_property):
    cases = ["the default loss", "a norm by the longest response"]
    groups, _ = compare(save_model(tmp_path, text=True), cases, MEGATRON, record_property)
    assert set(groups.values()) == {2}


@pytest.mark.slow
def test_a_moes_balance_loss_keeps_verls_micro_batches(tmp_path, record_property):
    balance = {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.5}
    folder = save_model(tmp_path, text=True, experts=4, moe_intermediate_size=48, norm_topk_prob=True)
    _, lines = compare(
        folder, ["the default loss"], MEGATRON | {"override_transformer_config": balance}, record_property
    )
    assert any("because the MoE's balance loss depends on which rows meet" in line for line in lines)
