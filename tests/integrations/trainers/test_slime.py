"""slime's real flags, scheduler, actor and loss, with the adapter and without it. They run where slime is installed."""

import importlib
import json
import pickle
import pkgutil
import re
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
import transformers
from PIL import Image

from tests.integrations.trainers import sglang_server, slime_run
from tests.integrations.trainers.comparing import assert_small
from tests.integrations.trainers.slime_run import ON
from tests.integrations.trainers.source_hosts import STORE
from tests.integrations.trainers.source_runs import (
    PAIR_PATCHES,
    errors_between,
    prompt_runs,
    rows_for,
    rows_of,
    save_models,
    words_of_example,
)
from tests.support.ranks import run_ranks
from vlkernels.frameworks.framework import Framework
from vlkernels.frameworks.hooks import SLIME_ACTOR_HOOKS
from vlkernels.frameworks.requirements import check_requirements
from vlkernels.integrations import slime as adapter
from vlkernels.integrations.slime import videos
from vlkernels.integrations.slime.flags import unsupported_flags

UNEVEN = (7, 2, 4, 3)
BATCH = "--rollout-batch-size 4 --n-samples-per-prompt 4 --global-batch-size 16"
DYNAMIC = "--use-dynamic-batch-size --max-tokens-per-gpu 100 --balance-data"
GENERATE = "vlkernels.integrations.slime.generate"
with_qwen3_vl = pytest.mark.skipif(not slime_run.HAS_BRIDGE, reason="this release of slime has no Qwen3-VL")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    models = save_models(tmp_path_factory.mktemp("slime"))
    STORE.folder = tmp_path_factory.mktemp("store")

    @cache
    def results(name, ranks, flags, sizes=UNEVEN, rollouts=1, recipe=None):
        bridge = "--megatron-to-hf-mode bridge" if slime_run.HAS_BRIDGE else ""
        args = slime_run.parse(models / name, ranks, f"{BATCH} {bridge} {flags}", recipe)
        shards = []
        for seed in range(rollouts):
            rows = rows_of(name, sizes, seed)
            shards.append(slime_run.scheduled(args, slime_run.samples_of(rows)))
        return run_ranks(ranks, slime_run.update, args, shards)

    results.models = models
    return results


@pytest.mark.parametrize("averaging", ["", "--calculate-per-token-loss"], ids=["by sample", "by token"])
@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, ""), (4, f"--context-parallel-size 2 {DYNAMIC}")], ids=["one rank", "DP2 x CP2"]
)
def test_an_update_equals_slimes_own(run, averaging, ranks, layout, record_property):
    runs = [1] * len(UNEVEN)
    if averaging and slime_run.HAS_BRIDGE:  # it averages each micro-batch apart, so both sides need the same ones
        runs[2] = min(ranks, 2)  # and each rank equally many, which splits this group
        layout = layout.replace(DYNAMIC, "")
    (off,) = run("text", 1, averaging)
    on = run("text", ranks, f"{ON} {averaging} {layout}")
    assert_small(errors_between(on[0], off), record_property)
    assert prompt_runs(on, rows_for(UNEVEN)) == runs


def mean_over_tokens(total_lengths, response_lengths, loss_masks, per_token):
    """A reducer under which a row's weight depends on the others of its micro-batch."""
    return lambda values: (values * torch.cat(loss_masks)).sum() / sum(response_lengths)


def centred_on_the_rank(args, data):
    """An advantage function under which a row's weight depends on the others of its rank."""
    mean = sum(data["rewards"]) / len(data["rewards"])
    data["advantages"] = [
        torch.full_like(kl, reward - mean) for kl, reward in zip(data["kl"], data["rewards"], strict=True)
    ]
    data["returns"] = data["advantages"]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("text", ""),
        ("text", "--calculate-per-token-loss"),
        ("text", f"--custom-pg-loss-reducer-function-path {__name__}.mean_over_tokens"),
        ("text", f"--custom-advantage-function-path {__name__}.centred_on_the_rank"),
        # Without slime's padding, which its balance loss counts as tokens and a pack does not have.
        ("moe", "--moe-aux-loss-coeff 0.5 --moe-router-load-balancing-type aux_loss --data-pad-size-multiplier 1"),
    ],
    ids=["default", "by token", "custom reducer", "custom advantages", "balance loss"],
)
def test_a_row_keeps_its_weight_at_dp2_with_several_in_a_micro_batch(run, name, flags, record_property):
    flags = f"--use-dynamic-batch-size --max-tokens-per-gpu 250 {flags}"
    off, on = run(name, 2, flags), run(name, 2, f"{ON} {flags}")
    assert_small(errors_between(on[0], off[0]), record_property)
    assert sum(prompt_runs(on, rows_for(UNEVEN))) < sum(UNEVEN)


def test_after_slimes_scheduler_each_of_8_prompts_runs_once_at_dp4(run):
    sizes, flags = (16,) * 8, "--rollout-batch-size 8 --n-samples-per-prompt 16 --global-batch-size 128"
    rows = rows_for(sizes)
    shards = slime_run.scheduled(slime_run.parse(run.models / "text", 4, flags), slime_run.samples_of(rows))
    assert [
        len({rows[n].group for n in pickle.loads(shard.inner.read_bytes())["sample_indices"]}) for shard in shards
    ] == [8] * 4
    on = run("text", 4, f"{ON} {flags}", sizes)
    assert prompt_runs(on, rows) == [1] * 8
    (line,) = [message for result in on for message in result.messages]
    saved, total = re.fullmatch(
        r"vlkernels is on in slime: 32 rows run as 2 packs, .* (\S+) of their (\S+) tokens; the slowest rank .*", line
    ).groups()
    ran = sum(len(ids) for trains, ids in on[0].passes if trains)
    assert int(total.replace(",", "")) - int(saved.replace(",", "")) == ran


def test_two_rollouts_of_two_steps_on_ranks_with_unequal_packs(run, record_property):
    """The second step is off-policy, and the actors sleep in between, which rebuilds their process groups."""
    sizes, flags = (3, 3, 2, 8), "--global-batch-size 8 --use-tis --eps-clip 0.001 --micro-batch-size 2"
    (off,) = run("text", 1, flags, sizes, 2)
    on = run("text", 2, f"{ON} {flags} --offload-train", sizes, 2)
    assert any(metrics.get("train/pg_clipfrac") for metrics in off.metrics)
    assert_small(errors_between(on[0], off), record_property)


def test_gspo_needs_no_old_pass(run, record_property):
    flags = "--advantage-estimator gspo"
    (off,), on = run("text", 1, flags), run("text", 2, f"{ON} {flags} --context-parallel-size 2")
    assert off.metrics[0].pop("rollout/log_probs") and "rollout/log_probs" not in on[0].metrics[0]
    assert_small(errors_between(on[0], off), record_property)
    assert [trains for trains, _ in on[0].passes] == [False] * 4 + [True] * 4  # the reference, and the update


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        ("text", 4, "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2"),
        ("moe", 2, "--expert-model-parallel-size 2 --recompute-granularity full --recompute-method uniform"),
    ],
    ids=["TP2 x PP2", "EP2"],
)
def test_split_weights_give_the_same_metrics_and_gradient_norm(run, name, ranks, layout, record_property):
    sizes, layers = (7, 5, 4), "--recompute-num-layers 1" * ("recompute" in layout)
    (off,), on = run(name, 1, "", sizes), run(name, ranks, f"{ON} {layout} {layers}", sizes)
    assert_small(errors_between(next(result for result in on if result.metrics), off, gradients=False), record_property)


def test_the_spec_alone_gives_slime_our_attention_under_cp(run, record_property):
    if slime_run.HAS_BRIDGE:
        pytest.skip("Megatron-Bridge ignores --spec")
    on = run("text", 2, "--spec vlkernels.integrations.megatron slime_spec --context-parallel-size 2")
    assert_small(errors_between(on[0], *run("text", 1, "")), record_property)


@with_qwen3_vl
@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, ""), (4, f"--context-parallel-size 2 {DYNAMIC}")], ids=["one rank", "DP2 x CP2"]
)
def test_an_update_of_qwen3_vl_equals_slimes_own(run, ranks, layout, record_property):
    (off,), on = run("vision", 1, ""), run("vision", ranks, f"{ON} {layout}")
    assert any("vision_model" in name and gradient.any() for name, gradient in off.gradients[0].items())
    assert_small(errors_between(on[0], off), record_property)


@with_qwen3_vl
def test_a_frozen_tower_sees_each_clip_once_in_a_rollout(run, record_property):
    flags = "--freeze-params-name-list vision_model --global-batch-size 8"  # the reference, the old policy, the update
    sizes = (4,) * 4
    (off,), on = run("vision", 1, flags, sizes), run("vision", 4, f"{ON} {flags} --context-parallel-size 2", sizes)
    assert_small(errors_between(on[0], off), record_property)
    assert sum(size for result in on for size in result.patches if size >= PAIR_PATCHES) == (3 + 3 + 2) * PAIR_PATCHES


@pytest.mark.parametrize("name", ["qwen2.5", pytest.param("qwen2.5-vl", marks=with_qwen3_vl)])
def test_an_update_of_qwen2_5_equals_slimes_own(run, name, record_property):
    (off,), on = run(name, 1, ""), run(name, 2, f"{ON} --context-parallel-size 2")
    assert_small(errors_between(on[0], off), record_property)


@pytest.mark.skipif(slime_run.HAS_BRIDGE, reason="this release of slime has no Qwen3.5 with a tower")
@pytest.mark.parametrize("ranks", [1, 4], ids=["one rank", "DP2 x TP2, EP4"])
def test_an_update_of_the_recipe_for_qwen3_5_equals_slimes_own(run, ranks, record_property):
    recipe = slime_run.flags_of("scripts/models/qwen3.5-35B-A3B.sh", "examples/geo3k_vlm/run_geo3k_qwen35.sh")
    flags = f"""
        --spec slime_plugins.models.qwen3_5_vl get_qwen3_5_vl_model_provider --moe-shared-expert-intermediate-size 192
        --rotary-percent 0.5 --make-vocab-size-divisible-by 8
        --tensor-model-parallel-size {min(ranks, 2)} --expert-model-parallel-size {ranks}
    """
    options = {"sizes": (4,) * 4, "recipe": recipe.replace("--moe-permute-fusion", "")}
    off, on = (run("qwen3.5-moe", ranks, f"{switch} {flags}", **options) for switch in ("", ON))
    assert any("visual" in name and gradient.any() for name, gradient in off[0].gradients[0].items())
    for mine, theirs in zip(on, off, strict=True):
        assert_small(errors_between(mine, theirs), record_property)
    # Two videos are behind the same ids, and a reply in the last group starts as its prompt does.
    assert prompt_runs(on[::2], rows_of("qwen3.5-moe", (4,) * 4)) == [2, 2, 1, 2]


def image_of(group):
    return {"images": [Image.new("RGB", (96, 64), (60 * group, 90, 200))]}


def video_of(group):
    """Frames as slime's dataset holds them. One group has an odd number, and one an image too."""
    noise = torch.rand((2 + group % 2 * group, 3, 3, 4), generator=torch.Generator().manual_seed(group))
    frames = torch.nn.functional.interpolate(255 * noise, (320, 416), mode="bilinear")
    return {"videos": [frames]} | (image_of(group) if group == 2 else {})


@with_qwen3_vl
def test_generate_calls_the_processor_once_a_group_and_sends_each_image_to_one_actor(run, record_property):
    def rollout(ranks, flags):
        args = slime_run.parse(run.models / "vision", ranks, f"{BATCH} --megatron-to-hf-mode bridge {flags}")
        samples, server, processor_calls = slime_run.generated(args, image_of)
        shards = slime_run.scheduled(args, samples)
        sent = sum(shard.inner.stat().st_size for shard in shards)
        return run_ranks(ranks, slime_run.update, args, [shards]), server.requests, processor_calls, sent

    (off,), stock_requests, stock_calls, stock_sent = rollout(1, "")
    on, requests, calls, sent = rollout(2, f"{ON} --custom-generate-function-path {GENERATE}")
    assert (requests, calls, stock_calls) == (stock_requests, 4, 16)
    assert sent < stock_sent / 16
    assert [result.objects_read for result in on] == [1 + 2] * 2  # its shard, and two groups' pixels
    assert_small(errors_between(on[0], off), record_property)


def padded_recipe():
    """slime's launch for Qwen3-VL-8B, with a frozen tower and one padded sequence in a micro-batch."""
    flags = slime_run.flags_of("scripts/models/qwen3-8B.sh", "examples/geo3k_vlm/run_geo3k_vlm.sh")
    padded = "--qkv-format bshd --micro-batch-size 1 --freeze-params-name-list vision_model"
    return flags.replace("--use-dynamic-batch-size", padded)


@with_qwen3_vl
@pytest.mark.parametrize("ranks", [1, 4], ids=["one rank", "TP4"])
def test_the_padded_recipe_on_video_equals_slimes_own_update_on_what_the_engine_saw(run, ranks, record_property):
    def parse(flags):
        flags = f"{BATCH} --tensor-model-parallel-size {ranks} {flags}"
        return slime_run.parse(run.models / "vision-4-heads", ranks, flags, padded_recipe())

    stock, ours = parse(""), parse(f"{ON} --custom-generate-function-path {GENERATE}")
    with mock.patch.object(videos, "_decode", wraps=videos._decode) as decode:
        samples, server, processor_calls = slime_run.generated(ours, video_of)
    assert (decode.call_count, processor_calls) == (4, 4)
    seen = []
    for sample in samples:
        prompt = server.prompts[sample.index]
        tokens = prompt.pop("input_ids")[0].tolist() + sample.tokens[-sample.response_length :]
        assert tokens == sample.tokens
        seen.append(replace(sample, multimodal_train_inputs=prompt))
    off = run_ranks(ranks, slime_run.update, stock, [slime_run.scheduled(stock, seen)])
    on = run_ranks(ranks, slime_run.update, ours, [slime_run.scheduled(ours, samples)])
    for mine, theirs in zip(on, off, strict=True):
        assert_small(errors_between(mine, theirs), record_property)
    shared = sum(len(sample.tokens) - sample.response_length for sample in samples[::4])
    ran = sum(len(ids) for trains, ids in on[0].passes if trains)
    assert 0 <= ran - shared - sum(sample.response_length - 1 for sample in samples) < shared / 4


@with_qwen3_vl
def test_the_trainer_gets_the_engines_prompt_for_a_video_without_timestamps(run):
    args = slime_run.parse(run.models / "qwen2.5-vl", 1, f"{BATCH} {ON} --custom-generate-function-path {GENERATE}")
    samples, server, _ = slime_run.generated(args, lambda _: video_of(0))
    ours = pickle.loads(samples[0].multimodal_train_inputs["vlkernels"].media.read_bytes())
    for name in ("pixel_values_videos", "video_grid_thw", "second_per_grid_ts"):
        assert torch.equal(torch.as_tensor(ours[name]), server.prompts[0][name])


@with_qwen3_vl
def test_padded_batches_under_cp_with_the_engines_log_probs(run, record_property):
    flags = "--qkv-format bshd --micro-batch-size 2 --use-tis"
    (off,), on = run("text", 1, flags), run("text", 2, f"{ON} {flags} --context-parallel-size 2")
    assert_small(errors_between(on[0], off), record_property)
    with pytest.raises(AssertionError, match="balance loss or z-loss counts each sample's padding"):
        run("moe", 1, f"{ON} {flags} --moe-aux-loss-coeff 0.5")
    whitened = f"{BATCH} {flags} --megatron-to-hf-mode bridge --context-parallel-size 2 --normalize-advantages"
    with pytest.raises(ValueError, match="--normalize-advantages with --qkv-format bshd"):
        adapter.init(slime_run.parse(run.models / "text", 2, whitened))


@pytest.mark.parametrize(
    ("media", "message"),
    [
        ({"videos": None}, "in its prompt, but no video"),
        ({"videos": ["clip.mp4"]}, "must be a tensor .* got str"),
        (video_of(3), "SGLang made .* tokens of a prompt with video, and the trainer"),
    ],
    ids=["unread", "no frames", "an engine that samples otherwise"],
)
def test_a_video_that_the_engine_would_not_see_as_the_trainer_does_is_refused(run, media, message, monkeypatch):
    monkeypatch.setattr(sglang_server, "FPS", 1)
    args = slime_run.parse(run.models / "vision", 1, f"{BATCH} {ON} --custom-generate-function-path {GENERATE}")
    with pytest.raises(ValueError, match=message):
        slime_run.generated(args, lambda _: dict(media))


@pytest.mark.parametrize("vision", [False, pytest.param(True, marks=with_qwen3_vl)])
def test_slime_accepts_the_examples_flags(vision, tmp_path):
    text = {"hidden_size": 4096, "num_hidden_layers": 36, "intermediate_size": 12288, "tie_word_embeddings": False}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e6 if vision else 1e6}
    config = transformers.Qwen3VLConfig(text_config=text) if vision else transformers.Qwen3Config(**text)
    config.save_pretrained(tmp_path)
    words = words_of_example("slime_grpo.sh", slime_run.CHECKOUT, tmp_path, tmp_path, tmp_path / "prompts.jsonl")
    assert json.loads(words[words.index("--runtime-env-json") + 1])["env_vars"]["VLKERNELS_ENABLE"] == "1"
    args = slime_run.parsed([*words[words.index("train.py") + 1 :], "--debug-train-only", "--no-rope-fusion"])
    assert pkgutil.resolve_name(args.custom_megatron_init_path) is adapter.init
    assert args.custom_generate_function_path == (GENERATE if vision else None)
    assert not list(unsupported_flags(args, replays_top_p=True)) and args.data_parallel_size == 2


def hooks_now():
    return [pkgutil.resolve_name(hook.partition("(")[0]) for hook in SLIME_ACTOR_HOOKS]


def test_without_the_flag_nothing_changes(run, monkeypatch):
    before = hooks_now()
    monkeypatch.setenv("VLKERNELS_ENABLE", "1")
    for module in ("install", "prompts", "step"):
        importlib.import_module(f"{adapter.__name__}.{module}")
    assert hooks_now() == before and not any(hook.__module__.startswith("vlkernels") for hook in before)
    (off,) = run("text", 1, "")
    assert prompt_runs([off], rows_for(UNEVEN)) == list(UNEVEN) and not off.messages


@pytest.mark.parametrize(
    "flags",
    [
        "--loss-type custom_loss",
        "--advantage-estimator ppo",
        "--use-routing-replay",
        "--allgather-cp",
        *["--rollout-top-p 0.9"] * (not slime_run.HAS_BRIDGE),
    ],
)
def test_a_flag_that_a_pack_cannot_serve_is_refused_by_name(run, flags):
    before, args = hooks_now(), slime_run.parse(run.models / "text", 1, f"{BATCH} {flags}")
    with pytest.raises(ValueError, match=f"does not support {flags}"):
        adapter.init(args)
    assert hooks_now() == before


def test_qwen3_vl_without_bridge_is_refused(run):
    with pytest.raises(ValueError, match=r"v0\.3\.0; .* use that release with --megatron-to-hf-mode bridge"):
        adapter.init(slime_run.parse(run.models / "vision", 1, BATCH))


def test_a_missing_hook_names_the_releases_that_work_and_changes_nothing(run, monkeypatch):
    args = slime_run.parse(run.models / "text", 1, BATCH)
    monkeypatch.setattr(slime_run.model, "loss_function", lambda args, batch, logits: None)
    before = hooks_now()
    with pytest.raises(ImportError, match=r"loss_function.* that work are 0\.3\.0, 0\.3\.1 .*624b824"):
        adapter.init(args)
    assert hooks_now() == before


def test_an_untested_release_warns(run, monkeypatch):
    args = slime_run.parse(run.models / "text", 1, f"{BATCH} --allgather-cp")
    monkeypatch.setattr(Framework, "version", "0.4.0")
    with pytest.warns(UserWarning, match="slime 0.4.0 has not been tested"), pytest.raises(ValueError):
        adapter.init(args)


def test_doctor_finds_the_release_and_its_hooks():
    statuses = {check.name: check.status for check in check_requirements("slime", load=True)}
    assert [statuses[name] for name in ("slime", "slime hooks", "megatron-core")] == ["ok"] * 3
