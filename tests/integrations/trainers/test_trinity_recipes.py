"""The settings of Trinity-RFT's own examples, with other sizes and paths, with the switch on against off."""

import instruments.hosts.verl_environment  # noqa: F401

# isort: split
import asyncio
import os

import pytest
import torch
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from trinity.common.experience import EID, CustomField, Experience
from verl.models.transformers import monkey_patch
from verl.workers.config import HFModelConfig

from instruments.hosts.verl_run import group_rows, save_qwen2_5_vl
from tests.integrations.trainers.comparing import assert_small
from tests.integrations.trainers.trinity_drivers import COPY, experiences, switch_on, trainer_of
from tests.integrations.trainers.verl_updates import comparable, errors_of, gradients_of, messages, run_side, sizes_at
from tests.support.models import new_qwen2_model, processor

GROUP, PROMPTS, HOPPER = 16, 4, (9, 0)  # on which Trinity builds the model without weights, except on one rank
DAPO_MATH = {
    "algorithm": {
        "algorithm_type": "dapo",
        "repeat_times": GROUP,
        "optimizer": {"lr": 1e-6, "lr_warmup_steps": 20},
        "kl_loss_fn": "none",
        "policy_loss_fn_args": {"clip_range_low": 0.2, "clip_range_high": 0.28, "clip_ratio_c": 1e6},
    },
    "trainer": {"grad_clip": 1.0, "use_dynamic_bsz": True},
}
_CHORD = {"mu_warmup_steps": 200, "mu_decay_steps": 400, "mu_peak": 0.1, "mu_valley": 0.1, "enable_phi_function": False}
_CHORD |= {"clip_range": 0.2, "sft_loss_agg_mode": "token-mean", "use_dynamic_bsz": True, "ngpus_trainer": 1}
_CHORD |= {"ppo_mini_batch_size": 12, "train_batch_size_expert": 4, "train_batch_size_usual": 8}
VISION = {
    "grpo_vlm": {"algorithm_type": "grpo"},
    "mix_vlm": {
        "algorithm_type": "mix_chord",
        "kl_loss_fn_args": {"kl_coef": 0.0},
        "entropy_loss_fn": "mix",
        "policy_loss_fn_args": _CHORD,
    },
}
# A prompt's tokens, a completion's most, and VLKERNELS_PACK_SAMPLES.
LENGTHS = {"long prompts": (60, 8, ""), "several waves": (60, 8, "6"), "long completions": (6, 60, "6")}


@pytest.fixture(scope="module", autouse=True)
def no_copy_of_the_plugin_stays():
    yield
    COPY.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def qwen2(tmp_path_factory):
    """It has five query heads to a key head, as the 32B has."""
    folder = tmp_path_factory.mktemp("qwen2")
    new_qwen2_model(hidden_size=80, num_attention_heads=10, num_key_value_heads=2).save_pretrained(folder)
    processor().tokenizer.save_pretrained(folder)
    return str(folder)


def packed_attention(query, key, value, *_, position_ids, softmax_scale, **__):
    """Stand in for flash-attn under verl's all-to-all. Each tensor is [1, tokens, heads, size]."""
    sequence = (position_ids[0] == 0).cumsum(0)
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    mask = (sequence[:, None] == sequence).tril()
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, key, value, mask, scale=softmax_scale, enable_gqa=True).transpose(1, 2)


def solutions(prompt_length, longest):
    """Make groups with uneven lengths. The last of each is masked, as DAPO does with a truncated one."""
    random, found = torch.Generator().manual_seed(0), []
    for task in range(PROMPTS):
        prompt = torch.randint(256, (prompt_length + task,), generator=random)
        for run, length in enumerate(torch.randint(2, longest, (GROUP,), generator=random).tolist()):
            tokens = torch.cat([prompt, torch.randint(256, (length,), generator=random)])
            advantages = torch.randn((), generator=random).repeat(length)
            scores = {"logprobs": torch.randn(length, generator=random) / 2 - 6, "reward": float(run)}
            scores |= {"advantages": advantages, "returns": advantages}
            mask = torch.full((length,), run < GROUP - 1)
            found.append(
                Experience(eid=EID(0, task, run), tokens=tokens, prompt_length=len(prompt), action_mask=mask, **scores)
            )
    return found


def dapo_updates(rank, on, folder, ulysses):
    if on:
        switch_on()
    else:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = flash_attention_forward
        monkey_patch._flash_attention_forward = packed_attention
    lines, trainer, found = messages(), trainer_of(DAPO_MATH, folder, PROMPTS * GROUP, ulysses, 400, HOPPER), {}
    tokens = sizes_at(trainer.actor_rollout_wg.engine.module, "layers.0.input_layernorm")
    for case, (*lengths, os.environ["VLKERNELS_PACK_SAMPLES"]) in LENGTHS.items():
        tokens.clear()
        with gradients_of(trainer.actor_rollout_wg.engine) as gradients:
            metrics = comparable(asyncio.run(trainer.train_step(solutions(*lengths))))
        found[case] = (gradients, {name: value for name, value in metrics.items() if "seqlen" not in name}), sum(tokens)
    return found, lines


@pytest.mark.parametrize(("replicas", "ulysses"), [(1, 1), pytest.param(2, 2, marks=pytest.mark.slow)])
def test_dapo_on_qwen2_5(qwen2, replicas, ulysses, record_property):
    """Both sides have the same ranks: the stock one runs Trinity's own Ulysses."""
    on, off = (run_side(switch, replicas * ulysses, dapo_updates, qwen2, ulysses) for switch in (True, False))
    (line,), errors = on[0][1], {}
    assert "vlkernels is on in Trinity-RFT's FSDP2 engine" in line and not off[0][1]
    for case, (prompt_length, longest, _) in LENGTHS.items():
        errors |= errors_of(case, on[0][0][case][0], off[0][0][case][0])
        ours, stock = ([found[case][1] for found, _ in side] for side in (on, off))
        batch = solutions(prompt_length, longest)
        once = sum(len(one.tokens) - one.prompt_length * (1 - 1 / GROUP) for one in batch)
        assert max(ours) <= max(stock)
        if prompt_length > longest:  # each prompt runs once a group, and no completion twice
            assert sum(ours) <= once
    assert_small(errors, record_property)


def vision_update(rank, on, folder, recipe, ulysses):
    if on:
        switch_on()
    algorithm = VISION[recipe] | {"repeat_times": 4, "optimizer": {"lr": 1e-6}}
    lines, settings = messages(), {"algorithm": algorithm, "trainer": DAPO_MATH["trainer"]}
    # One row fills a micro-batch, or Trinity mixes up their positions.
    longest = max(len(row["input_ids"]) for row in group_rows(HFModelConfig(path=folder), 2, 4, frames=8))
    trainer = trainer_of(settings, folder, 12, ulysses, longest, HOPPER)
    batch = experiences(trainer, 3, 4, frames=8, fps=0.5)
    if recipe == "mix_vlm":  # as its sampler marks them
        fields = [CustomField("is_expert", "expert_mask", torch.bool), CustomField("step", "step", torch.int32)]
        for one in batch:
            one.info, one.custom_fields = {"is_expert": one.eid.task == 2, "step": 200}, fields
    engine = trainer.actor_rollout_wg.engine
    patches = sizes_at(engine.module, "patch_embed")
    with gradients_of(engine) as gradients:
        metrics = comparable(asyncio.run(trainer.train_step(batch)))
    return (gradients, metrics), sum(patches), lines


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "ulysses"), [("grpo_vlm", 1), ("mix_vlm", 2)])
def test_the_vision_examples_on_qwen2_5_vl(recipe, ulysses, tmp_path, record_property):
    folder = save_qwen2_5_vl(tmp_path)
    on, ((stock, stock_patches, _),) = (
        run_side(switch, ranks, vision_update, folder, recipe, ranks) for switch, ranks in ((True, ulysses), (False, 1))
    )
    result, _, (line,) = on[0]
    assert "vlkernels is on" in line and any("visual" in name and value.any() for name, value in stock[0].items())
    assert 4 * sum(patches for _, patches, _ in on) == stock_patches  # once a group, over all the ranks
    assert_small(errors_of(recipe, result, stock), record_property)
