"""NeMo-RL's real config, `Policy`, worker and loss, with the adapter and without it. They run where it is installed."""

import json
import pkgutil
import runpy
import sys
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import cache
from importlib import metadata

import pytest
import torch

from tests.integrations.trainers import nemo_rl_run
from tests.integrations.trainers.comparing import assert_small
from tests.integrations.trainers.source_runs import (
    PAIR_PATCHES,
    PROMPT,
    errors_between,
    prompt_runs,
    rows_for,
    rows_of,
    save_models,
    words_of_example,
)
from tests.support.ranks import run_ranks
from vlkernels.backends.megatron.quantizers import check_quantizers
from vlkernels.frameworks.framework import Framework
from vlkernels.frameworks.hooks import NEMO_RL_DRIVER_HOOKS, NEMO_RL_WORKER_HOOKS
from vlkernels.frameworks.requirements import check_requirements
from vlkernels.integrations import nemo_rl as adapter
from vlkernels.integrations.nemo_rl.options import check_options

ON, OFF = "vlkernels.integrations.nemo_rl:Policy", "nemo_rl.models.policy.lm_policy:Policy"
UNEVEN, EVEN = (7, 2, 4, 3), (4,) * 4
PACKING = "policy.sequence_packing.enabled=true"
CP2 = f"policy.megatron_cfg.context_parallel_size=2 policy.make_sequence_length_divisible_by=4 {PACKING}"
TOWER = (
    "+policy.megatron_cfg.freeze_config="
    "{freeze_language_model:false,freeze_vision_model:%s,freeze_vision_projection:%s}"
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    models, converted = save_models(tmp_path_factory.mktemp("nemo")), tmp_path_factory.mktemp("converted")

    @cache
    def results(policy, name, ranks, options="", sizes=UNEVEN, steps=1):
        config = nemo_rl_run.configure(models / name, options)
        batches = [nemo_rl_run.batch_of(rows_for(sizes, name == "vision", seed)) for seed in range(steps)]
        return run_ranks(ranks, nemo_rl_run.update, policy, config, converted, batches)

    @cache
    def on_and_off(file, name, ranks, options="", short=False, change=None):
        """The errors on every rank under one of NeMo-RL's recipes, and the results with the adapter and without."""
        config, rows = nemo_rl_run.recipe(file, models / name, ranks, options), rows_of(name, EVEN)
        batches = [nemo_rl_run.batch_of(with_short_prompts(rows) if short else rows)]
        off, on = (run_ranks(ranks, nemo_rl_run.update, kind, config, converted, batches, change) for kind in (OFF, ON))
        assert [result.quantizers for result in on] == [result.quantizers for result in off]
        found = enumerate(map(errors, on, off))
        return {f"{name} on {rank}": error for rank, of_rank in found for name, error in of_rank.items()}, on, off

    results.models, results.on_and_off = models, on_and_off
    return results


def errors(on, off, **options):
    logprobs = zip(on.logprobs, off.logprobs, strict=True)
    return errors_between(on, off, **options) | {"log-probs": max((a - b).abs().max().item() for a, b in logprobs)}


@pytest.mark.parametrize("averaging", ["", "loss_fn.token_level_loss=false"], ids=["by token", "by sequence"])
@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), (4, CP2)], ids=["one rank", "DP2 x CP2"])
def test_an_update_equals_nemo_rls_own(run, averaging, ranks, layout, record_property):
    (off,) = run(OFF, "text", 1, averaging)
    on = run(ON, "text", ranks, f"{averaging} {layout}")
    assert_small(errors(on[0], off), record_property)
    assert prompt_runs(on, rows_for(UNEVEN)) == [1] * len(UNEVEN)


POSITIVES = "++loss_fn.positive_example_nll_weight=0.5"  # a mean within each micro-batch
BY_TOKENS = "policy.dynamic_batching.enabled=true policy.dynamic_batching.train_mb_tokens=400"


@pytest.mark.parametrize(
    "options",
    ["policy.train_micro_batch_size=4", f"policy.train_micro_batch_size=4 {POSITIVES}", f"{BY_TOKENS} {POSITIVES}"],
    ids=["default", "positive examples", "positive examples, dynamic"],
)
def test_a_row_keeps_its_weight_at_dp2_with_several_in_a_micro_batch(run, options, record_property):
    off, on = run(OFF, "text", 2, options), run(ON, "text", 2, options)
    assert bool(off[0].metrics[0]["positive_nll_loss"]) == (POSITIVES in options)
    assert_small(errors(on[0], off[0]), record_property)
    assert sum(prompt_runs(on, rows_for(UNEVEN))) < sum(UNEVEN)


@pytest.mark.parametrize("batching", [PACKING, "policy.dynamic_batching.enabled=true"], ids=["packing", "dynamic"])
def test_the_drivers_sharding_scatters_no_group(run, batching):
    rows, options = rows_for((16,) * 8), f"{batching} policy.train_global_batch_size=128"
    data = nemo_rl_run.batch_of(rows)
    data["group"] = torch.tensor([row.group for row in rows])
    for kind, visits in ((OFF, range(25, 33)), (ON, [8])):
        policy = nemo_rl_run.without_workers(kind, nemo_rl_run.configure(run.models / "text", options), 4)
        for shards in (policy._shard_for_train(data, 128), policy._shard_for_logprob(data)[0]):
            assert sum(len(shard["group"].unique()) for shard in shards) in visits


def test_each_of_8_prompts_runs_once_at_dp4(run):
    sizes = (16,) * 8
    on = run(ON, "text", 4, f"{PACKING} policy.train_global_batch_size=128", sizes)
    assert prompt_runs(on, rows_for(sizes)) == [1] * 8
    (line,) = [message for result in on for message in result.messages]
    assert line.startswith("vlkernels is on in NeMo-RL's Megatron policy: 32 rows run as 2 packs, and sharing saved")


def test_two_generations_of_two_steps_on_ranks_with_unequal_packs(run, record_property):
    sizes, options = (3, 3, 2, 8), "policy.train_global_batch_size=8 loss_fn.use_importance_sampling_correction=true"
    (off,) = run(OFF, "text", 1, options, sizes, 2)
    on = run(ON, "text", 2, f"{options} policy.dynamic_batching.enabled=true policy.train_micro_batch_size=2", sizes, 2)
    assert off.metrics[0]["probs_ratio_max"] > 1.001
    assert_small(errors(on[0], off), record_property)


def test_split_weights_give_the_same_metrics_and_gradient_norm(run, record_property):
    layout = "tensor_model_parallel_size=2 sequence_parallel=true pipeline_model_parallel_size=2"
    options = " ".join(f"policy.megatron_cfg.{option}" for option in layout.split())
    (off,), on = run(OFF, "text", 1, "", (7, 5, 4)), run(ON, "text", 4, options, (7, 5, 4))
    assert_small(errors(on[0], off, gradients=False), record_property)


@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), (4, CP2)], ids=["one rank", "DP2 x CP2"])
def test_an_update_of_qwen3_vl_equals_nemo_rls_own(run, ranks, layout, record_property):
    (off,), on = (
        run(OFF, "vision", 1, TOWER % (False, False)),
        run(ON, "vision", ranks, f"{TOWER % (False, False)} {layout}"),
    )
    assert any("vision_model" in name and gradient.any() for name, gradient in off.gradients[0].items())
    assert_small(errors(on[0], off), record_property)
    distinct = (3 + 3 + 2) * PAIR_PATCHES * 1536 * 4
    assert sum(result.bytes_sent[-1] for result in on if result.cp_rank == 0) < 1.1 * distinct < off.bytes_sent[-1] / 3


def test_a_frozen_tower_sees_each_clip_once_in_a_generation(run, record_property):
    frozen = TOWER % (True, True)
    (off,), on = run(OFF, "vision", 1, frozen), run(ON, "vision", 4, f"{frozen} {CP2}")
    assert_small(errors(on[0], off), record_property)
    assert sum(size for result in on for size in result.patches if size >= PAIR_PATCHES) == (3 + 3 + 2) * PAIR_PATCHES


def test_a_lora_update_equals_nemo_rls_own(run, record_property):
    options = "policy.megatron_cfg.peft.enabled=true policy.megatron_cfg.peft.lora_B_init_method=xavier"
    (off,), (on,) = run(OFF, "text", 1, options), run(ON, "text", 1, options)
    assert all("adapter" in name for name in on.gradients[0])
    assert_small(errors(on, off), record_property)


def test_the_update_without_an_old_pass_is_the_same(run, record_property):
    (on,) = run(ON, "text", 1, "loss_fn.force_on_policy_ratio=true")
    assert_small(errors(on, *run(OFF, "text", 1, "")), record_property)


MOE_RECIPE = "configs/recipes/llm/performance/grpo-qwen3-30ba3b-4n8g.yaml"
W4A4_RECIPE = "configs/recipes/llm/grpo-qwen3-30ba3b-4n4g-megatron-qa-nvfp4-w4a4-real.yaml"
CALIBRATION = "++policy.quant_calib_data=random ++policy.quant_calib_size=4 ++policy.quant_sequence_length=32"
with_modelopt = pytest.mark.skipif(not any(metadata.distributions(name="nvidia-modelopt")), reason="needs ModelOpt")


def experts_on(ranks):
    return f"policy.megatron_cfg.expert_model_parallel_size={ranks}"


@pytest.mark.parametrize(
    ("file", "ranks"),
    [(MOE_RECIPE, 1), (MOE_RECIPE, 2), ("configs/grpo_math_qwen30ba3b_megatron.yaml", 4)],
    ids=["one rank", "DP2, EP2", "DP2 x TP2, EP4"],
)
def test_an_update_of_the_moe_recipes_equals_nemo_rls_own(run, file, ranks, record_property):
    found, on, _ = run.on_and_off(file, "moe", ranks, experts_on(ranks))
    assert_small(found, record_property)
    assert prompt_runs(on[:: max(ranks // 2, 1)], rows_for(EVEN)) == [1] * 4


@pytest.mark.parametrize(
    ("name", "file", "ranks", "options"),
    [
        ("qwen2.5", "grpo_math_1B_megatron", 1, ""),
        ("qwen2.5-vl", "recipes/vlm/vlm_grpo-qwen2.5-vl-3b-instruct-clevr-1n8g-megatrontp2.v1", 2, ""),
        ("qwen3.5-moe", "recipes/vlm/vlm_grpo-qwen3.5-35ba3b-geo3k-2n8g-megatron-ep16", 2, experts_on(2)),
    ],
    ids=["Qwen2.5", "Qwen2.5-VL", "Qwen3.5"],
)
def test_an_update_of_another_familys_recipe_equals_nemo_rls_own(run, name, file, ranks, options, record_property):
    assert_small(run.on_and_off(f"configs/{file}.yaml", name, ranks, options)[0], record_property)


def with_short_prompts(rows):
    """As in a recipe for maths: prompts of 8 tokens, and one group's completions are far longer than the others'."""

    def shortened(row):
        ids = torch.cat([row.ids[PROMPT - 8 :], *[row.ids[PROMPT:]] * (4 * (row.group == 0))])
        return replace(row, ids=ids, mask=torch.arange(len(ids)) >= 8, prompt_length=8)

    return [shortened(row) for row in rows]


def test_with_short_prompts_the_slowest_expert_parallel_rank_has_no_more_tokens_than_stock(run, record_property):
    found, *results = run.on_and_off(MOE_RECIPE, "moe", 2, experts_on(2), short=True)
    assert_small(found, record_property)
    on, off = ([sum(len(ids) for trains, ids in rank.passes if trains) for rank in ranks] for ranks in results)
    assert max(on) <= max(off)


@with_modelopt
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_update_of_the_w4a4_recipe_equals_nemo_rls_own(run, ranks, record_property):
    quantizers = nemo_rl_run.EXAMPLES / "modelopt/quant_configs/nvfp4_experts.yaml"
    if not (nemo_rl_run.EXAMPLES / W4A4_RECIPE).exists():
        pytest.skip("this release has no such recipe")
    options = f"{experts_on(ranks)} {CALIBRATION} policy.quant_cfg={quantizers}"
    found, on, _ = run.on_and_off(W4A4_RECIPE, "moe", ranks, options)
    assert_small(found, record_property)
    assert prompt_runs(on, rows_for(EVEN)) == [1] * 4 and on[0].quantizers == 4 * 4
    _, (plain,), _ = run.on_and_off(MOE_RECIPE, "moe", 1, experts_on(1))
    assert (on[0].logprobs[0] - plain.logprobs[0]).abs().max() > 0.01


def quantizing(folder, algorithm, settings, *names):
    entries = [{"quantizer_name": name, "enable": True, "cfg": settings} for name in names]
    config = {"algorithm": algorithm, "quant_cfg": [{"quantizer_name": "*", "enable": False}, *entries]}
    (folder / "quantizers.yaml").write_text(json.dumps(config))
    return f"{CALIBRATION} ++policy.quant_cfg={folder}/quantizers.yaml"


def quantize_the_head(model):
    """Only now, since Megatron cannot save a head that has quantisers."""
    for quantizer, axis in ((model.output_layer.input_quantizer, (0, 1)), (model.output_layer.weight_quantizer, 0)):
        quantizer.set_from_attribute_config({"num_bits": 3, "axis": axis, "enable": True})


@with_modelopt
def test_no_quantizer_of_attention_or_of_the_head_is_bypassed(run, tmp_path, record_property):
    options = quantizing(tmp_path, "max", {"num_bits": 3}, "*_bmm_quantizer")
    found, (on,), _ = run.on_and_off("configs/grpo_math_1B_megatron.yaml", "text", 1, options, change=quantize_the_head)
    assert on.quantizers == 4 * 3 + 2
    assert_small(found, record_property)


@with_modelopt
def test_a_scale_from_the_batch_is_refused(run, tmp_path):
    options = quantizing(tmp_path, "max", {"num_bits": 8, "type": "dynamic"}, "*linear_fc2.input_quantizer")
    with pytest.raises(Exception, match=r"linear_fc2\.input_quantizer takes its scale or bias from all the tokens"):
        run(ON, "text", 1, f"{options} policy.megatron_cfg.gradient_accumulation_fusion=false")


@with_modelopt
@pytest.mark.parametrize(
    ("settings", "amax"),
    [
        ({"num_bits": 8}, None),
        ({"num_bits": 8}, 3.0),
        ({"num_bits": 8, "axis": -1}, None),
        ({"num_bits": 8, "axis": 0}, None),
        ({"num_bits": 8, "block_sizes": {-1: None}, "type": "dynamic"}, None),
        ({"num_bits": 8, "block_sizes": {-1: 16}}, None),
        ({"num_bits": 8, "block_sizes": {-1: 16, -3: 2}}, None),
        ({"num_bits": (4, 3), "use_constant_amax": True}, None),
        ({"num_bits": (4, 3), "bias": {-3: None, "type": "dynamic"}}, 3.0),
        ({"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}, None),
        ({"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}, 3.0),
    ],
)
def test_a_quantizer_is_refused_exactly_if_other_tokens_change_its_result(settings, amax):
    from modelopt.torch.quantization.config import QuantizerAttributeConfig
    from modelopt.torch.quantization.nn import TensorQuantizer

    quantizer = TensorQuantizer(QuantizerAttributeConfig(**settings), amax=amax)
    model, x = torch.nn.ModuleDict({"input_quantizer": quantizer}), torch.linspace(-1, 1, 256).view(4, 2, 32)
    others = x * 7.3
    others[0, 0] = x[0, 0]
    is_local = torch.equal(*(deepcopy(quantizer)(batch)[0, 0] for batch in (x, others)))
    for _ in range(2):  # its first call rewrites some of its settings
        with nullcontext() if is_local else pytest.raises(ValueError, match="input_quantizer takes its scale"):
            check_quantizers(model)
        quantizer(x)


class Reached(Exception):
    pass


@pytest.mark.parametrize(
    ("options", "skips"),
    [
        ("", True),
        ("policy.train_global_batch_size=8", False),
        ("grpo.seq_logprob_error_threshold=2", False),
        ("grpo.async_grpo.enabled=true", False),
        ("loss_fn.use_kl_in_reward=true", False),
        ("loss_fn.use_cispo=true", False),
        ("policy.megatron_cfg.peft.enabled=true policy.megatron_cfg.peft.dropout=0.1", False),
    ],
)
def test_the_launcher_gives_run_grpo_our_policy_and_drops_a_needless_old_pass(
    run, options, skips, tmp_path, monkeypatch
):
    """NeMo-RL's script runs as far as its `setup`, which would start Ray."""

    def reached(config, *arguments):
        raise Reached(config.loss_fn.force_on_policy_ratio, arguments[-1])

    overrides = nemo_rl_run.overrides_for(run.models / "text", f"{options} logger.log_dir={tmp_path}")
    monkeypatch.setattr(sys, "argv", ["launcher", str(nemo_rl_run.EXAMPLES / "run_grpo.py"), *overrides])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("nemo_rl.algorithms.grpo.setup", nemo_rl_run.grpo.setup)  # so that it is put back
    monkeypatch.setattr(nemo_rl_run.lm_policy.Policy, "__init__", nemo_rl_run.lm_policy.Policy.__init__)
    monkeypatch.setattr("nemo_rl.distributed.virtual_cluster.init_ray", lambda: None)
    monkeypatch.setattr("nemo_rl.data.utils.setup_response_data", lambda *_: [None] * 4)
    monkeypatch.setattr("vlkernels.integrations.nemo_rl.grpo._stock_setup", reached)
    with pytest.raises(Reached) as stop:
        runpy.run_module(adapter.__name__, run_name="__main__")
    assert stop.value.args == (skips, adapter.Policy)


@pytest.mark.parametrize("kind", [OFF, ON])
def test_a_script_that_makes_its_policy_without_setup_hears_so(run, kind, monkeypatch, caplog):
    """`run_grpo_single_controller.py` is one."""
    from vlkernels.integrations.nemo_rl import grpo

    stock_init = nemo_rl_run.lm_policy.Policy.__init__
    monkeypatch.setattr("nemo_rl.algorithms.grpo.setup", nemo_rl_run.grpo.setup)  # so that it is put back
    grpo.install("mine.py")
    nemo_rl_run.without_workers(kind, nemo_rl_run.configure(run.models / "text"), 1)
    assert ("prompts are not shared, because mine.py makes its Policy without" in caplog.text) == (kind == OFF)
    assert nemo_rl_run.lm_policy.Policy.__init__ is stock_init


def test_nemo_rl_accepts_the_examples_options(tmp_path):
    checkout = nemo_rl_run.EXAMPLES.parent
    words = words_of_example("nemo_rl_grpo.sh", checkout, tmp_path)
    script, _, file, *overrides = words[words.index(adapter.__name__) + 1 :]
    config = nemo_rl_run.loaded(checkout / file, overrides)
    check_options(config.policy)
    assert (checkout / script).is_file() and config.policy["megatron_cfg"]["freeze_config"]["freeze_vision_model"]


def hooks_now():
    return [pkgutil.resolve_name(hook.partition("(")[0]) for hook in (*NEMO_RL_DRIVER_HOOKS, *NEMO_RL_WORKER_HOOKS)]


def imported_afresh(module):
    return runpy.run_module(f"{adapter.__name__}.{module}")


def test_importing_the_adapter_changes_nothing(run, monkeypatch):
    monkeypatch.setenv("VLKERNELS_ENABLE", "1")
    before = hooks_now()
    for module in ("policy", "grpo", "worker"):
        imported_afresh(module)
    assert hooks_now() == before
    (off,) = run(OFF, "text", 1, "")
    assert prompt_runs([off], rows_for(UNEVEN)) == list(UNEVEN) and not off.messages


@pytest.mark.parametrize("name", ["worker.Worker", pytest.param("quant_worker.QuantWorker", marks=with_modelopt)])
def test_ray_can_send_the_worker_class(name):
    import ray

    kind = pkgutil.resolve_name(f"{adapter.__name__}.{name}").__ray_metadata__.modified_class
    assert len(ray.cloudpickle.loads(ray.cloudpickle.dumps(kind)).__mro__) == len(kind.__mro__)


@pytest.mark.parametrize(
    "option",
    [
        "policy.megatron_cfg.enabled=false",
        "policy.generation.top_p=0.9",
        "policy.generation.top_k=20",
        "policy.generation.backend=megatron",
        "policy.draft.enabled=true",
        "policy.generation.vllm_cfg.kv_cache_dtype=fp8",
    ],
)
def test_an_option_that_a_pack_cannot_serve_is_refused_by_name(run, option):
    with pytest.raises(ValueError, match=f"does not support {option}"):
        adapter.setup(nemo_rl_run.configure(run.models / "text", option), None, None, None)


def test_another_loss_is_refused(run):
    from nemo_rl.algorithms.loss import NLLLossFn

    policy = nemo_rl_run.without_workers(ON, nemo_rl_run.configure(run.models / "text"), 1)
    with pytest.raises(TypeError, match="and not NLLLossFn"):
        policy.train(nemo_rl_run.batch_of(rows_for(UNEVEN)), NLLLossFn())


@pytest.mark.parametrize(
    ("module", "hook"),
    [
        ("policy", "nemo_rl.models.policy.lm_policy.Policy._shard_for_train"),
        ("worker", "nemo_rl.models.megatron.train.forward_with_post_processing_fn"),
    ],
)
def test_a_missing_hook_names_the_commit_that_works(module, hook, monkeypatch):
    monkeypatch.delattr(hook)
    with pytest.raises(ImportError, match=rf"{hook}.* use NVIDIA-NeMo/RL at v0.7.0 or commit 7ea279a"):
        imported_afresh(module)


def test_an_untested_release_warns(monkeypatch):
    monkeypatch.setattr(Framework, "version", "0.8.0")
    with pytest.warns(UserWarning, match="nemo-rl 0.8.0 has not been tested"):
        imported_afresh("policy")


def test_doctor_finds_the_release_and_its_hooks():
    statuses = {check.name: check.status for check in check_requirements("nemo-rl", load=True)}
    assert [statuses[name] for name in ("nemo-rl", "nemo-rl hooks", "megatron-core", "megatron-bridge")] == ["ok"] * 4
