"""ms-swift's GRPO trainer with the plugin, against unpatched Transformers and against itself without the plugin."""

import os

import pytest
import torch
from transformers import AutoConfig

from instruments.hosts import fla_stand_ins
from instruments.hosts.engine_stand_ins import install_apex
from instruments.hosts.swift_run import FLAGS, Run
from tests.integrations.trainers.comparing import assert_small, by_checkpoint_name, differences, stock_model
from tests.integrations.trainers.families import by_module_name, save_family
from tests.support.ranks import run_ranks
from vlkernels.backends.megatron.runner import runner_of

# isort: split
from swift.template import TEMPLATE_MAPPING  # after `swift_run`, which sets vLLM up

FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
EVERYTHING_TRAINED = {"tuner_type": "full", "freeze_vit": False, "freeze_aligner": False}
APEX = {"gradient_accumulation_fusion": True, "overlap_grad_reduce": True}


def layout(tp=1, cp=1, pp=1, sp=True):
    sizes = {"tensor_model": tp, "context": cp, "pipeline_model": pp}
    return {f"{name}_parallel_size": size for name, size in sizes.items()} | {"sequence_parallel": sp}


def keep_megatrons_recomputation(flags):
    """Under the default budget a small model would recompute nothing, whatever the flags say."""
    if "recompute_granularity" in flags:
        os.environ["VLKERNELS_ACTIVATION_BUDGET"] = "off"


def prepare_template(flags):
    """Give another family's template the small vocabulary's ids, as the published ones are in its class."""
    config = AutoConfig.from_pretrained(flags["model"])
    if "template" in flags and hasattr(config, "vision_config"):
        template = TEMPLATE_MAPPING[flags["template"]].template_cls
        template.image_token_id, template.video_token_id = config.image_token_id, config.video_token_id
    if "qwen3.5" in flags["model"].name:
        fla_stand_ins.install()


def transformers_gradients(model_folder, samples, advantages, temperature):
    """Each sample's log-probs, and the gradient of the GRPO loss of a first step, one sample at a time."""
    model = stock_model(model_folder)
    logprobs = []
    for sample, advantage in zip(samples, advantages, strict=True):
        ids, scored = torch.tensor([sample["input_ids"]]), torch.tensor(sample["labels"][1:]) != -100
        media = {
            name: torch.as_tensor(value).clone() for name, value in sample.items() if "pixel" in name or "grid" in name
        }
        types = sample["mm_token_type_ids"].view_as(ids).clone() if media else None
        logits = model(input_ids=ids, mm_token_type_ids=types, **media).logits[0, :-1]
        logprobs.append((logits / temperature).log_softmax(-1).gather(1, ids[0, 1:, None])[scored, 0])
        (-advantage * logprobs[-1].mean() / len(samples)).backward()
    return logprobs, by_checkpoint_name(model, experts_apart=model.config.model_type == "qwen3_5_moe")


def first_step(rank, folder, flags):
    """From the last rank: the samples as ms-swift encodes them, their micro-batches, and each weight's gradient."""
    if flags.get("gradient_accumulation_fusion"):
        install_apex()
    keep_megatrons_recomputation(flags)
    prepare_template(flags)
    run = Run(folder, plugin=True, **flags)
    assert run.trainer.config.gradient_accumulation_fusion == ("gradient_accumulation_fusion" in flags)
    samples = run.recording_samples()
    before, rows = run.weights(), []
    decoder = runner_of(run.trainer.unwrapped_models[0]).gpt.decoder
    decoder.register_forward_hook(lambda _, __, hidden: rows.append(len(hidden)))
    run.step()
    if "text" in flags["model"].name:  # the last two passes are the update's, and a pack is padded to the 4 ranks
        groups = [[sample["input_ids"] for sample in samples[start : start + 4]] for start in (0, 4)]
        prefixes = [{tuple(ids[: end + 1]) for ids in group for end in range(len(ids))} for group in groups]
        assert rows[-2:] == [-(-len(distinct) // 4) for distinct in prefixes]
    gradients = {name: before[name] - weight for name, weight in run.weights().items()}
    if rank == torch.distributed.get_world_size() - 1:
        return samples, [batch["grpo_batch"] for batch in run.micro_batches()], gradients


CASES = {
    "TP2 SP PP2": ("dense", "videos", layout(tp=2, pp=2)),
    "TP2 SP CP2, Apex": ("dense", "videos", layout(tp=2, cp=2) | FULL_RECOMPUTE | APEX),
    "tied, Apex": ("tied", "videos", layout(sp=False) | APEX),
    "TP2 without SP, CP2, tied, mixed media": ("tied", "mixed", layout(tp=2, cp=2, sp=False) | {"micro_batch_size": 2}),
    "MoE, TP2 SP CP2 EP2": (
        "moe",
        "mixed",
        layout(tp=2, cp=2) | FULL_RECOMPUTE | {"expert_model_parallel_size": 2, "expert_tensor_parallel_size": 1},
    ),
    "text MoE, TP2 SP CP2": (
        "text moe",
        "questions",
        layout(tp=2, cp=2) | FULL_RECOMPUTE | {"template": "qwen3", "expert_tensor_parallel_size": 1},
    ),
    "Qwen3.5 MoE, TP2 SP CP2": (
        "qwen3.5-moe",
        "mixed",
        layout(tp=2, cp=2) | FULL_RECOMPUTE | {"template": "qwen3_5", "expert_tensor_parallel_size": 1},
    ),
    "Qwen3.5 with its projections apart, TP2 without SP, PP2": (
        "qwen3.5",
        "videos",
        layout(tp=2, pp=2, sp=False) | {"template": "qwen3_5", "linear_decoupled_in_proj": True},
    ),
    "Qwen2.5-VL, TP2 SP CP2": ("qwen2.5-vl", "mixed", layout(tp=2, cp=2) | {"template": "qwen2_5_vl"}),
}


@pytest.mark.parametrize(("model", "data", "flags"), CASES.values(), ids=CASES)
def test_logprobs_and_gradients_equal_transformers(files, tmp_path, model, data, flags, record_property):
    folder = files[model] if model in files else save_family(tmp_path, model)
    flags = EVERYTHING_TRAINED | flags | {"model": folder, "dataset": files[data]}
    ranks = flags["tensor_model_parallel_size"] * flags["context_parallel_size"] * flags["pipeline_model_parallel_size"]
    *_, (samples, batches, gradients) = run_ranks(ranks, first_step, tmp_path, flags)
    advantages = [row[0] for batch in batches for row in batch.advantages]
    logprobs, wanted = transformers_gradients(folder, samples, advantages, FLAGS["temperature"])

    assert all(gradient.any() for name, gradient in wanted.items() if "merger" in name)
    errors = differences(by_module_name(gradients), wanted)
    for name in ("old_per_token_logps", "ref_per_token_logps"):
        got = torch.cat([getattr(batch, name)[batch.completion_mask] for batch in batches])
        errors[name] = (got - torch.cat(logprobs)).abs().max().item()
    assert_small(errors, record_property)


def two_steps(_, folder, plugin, flags):
    """The second is off-policy if a generation has two, and its adapters are no longer zero."""
    keep_megatrons_recomputation(flags)
    run = Run(folder, plugin, **flags)
    assert ("vlkernels" in type(run.trainer).__module__) == plugin
    for name, parameter in run.trainer.unwrapped_models[0].named_parameters():
        if "lora_A" in name:  # its initial values come from a generator that depends on what was imported
            parameter.data.copy_(torch.randn(parameter.shape, generator=torch.Generator().manual_seed(len(name))) / 8)
    passes = []
    run.trainer.unwrapped_models[0].language_model.decoder.register_forward_hook(lambda *_: passes.append(1))
    before, logs = run.weights(), [run.step(), run.step()]
    if plugin and flags["steps_per_generation"] == 1:
        assert len(passes) == 2 * 2 * 2  # in each step, the reference and the update of two groups
    return logs, {name: weight - before[name] for name, weight in run.weights().items()}


ON_AND_OFF = {
    "LoRA": ("dense", 1, {}),
    "on-policy, with no old pass": (
        "dense",
        1,
        {"steps_per_generation": 1, "rollout_importance_sampling_mode": "token_truncate", "micro_batch_size": 2},
    ),
    # Not with SP, under which the stock gradient of a trained tower is wrong.
    "LoRA in the tower too, TP2": ("dense", 2, layout(tp=2, sp=False) | {"freeze_vit": False, "freeze_aligner": False}),
    "DAPO, entropy, TP2 SP": (
        "dense",
        2,
        layout(tp=2)
        | {"loss_type": "dapo", "top_entropy_quantile": 0.6, "log_entropy": True}
        | {"micro_batch_size": 2, "rollout_importance_sampling_mode": "token_truncate"},
    ),
    "two data-parallel ranks, two rows in a micro-batch": ("dense", 2, {"micro_batch_size": 2}),
    "the same, with a mean over each one's tokens": ("dense", 2, {"micro_batch_size": 2, "loss_type": "bnpo"}),
    "MoE with its balance loss and z-loss, two data-parallel ranks": (
        "moe",
        2,
        FULL_RECOMPUTE
        | {"tuner_type": "full", "moe_aux_loss_coeff": 0.5, "moe_z_loss_coeff": 0.1, "expert_model_parallel_size": 2},
    ),
}


@pytest.mark.parametrize(("model", "ranks", "flags"), ON_AND_OFF.values(), ids=ON_AND_OFF)
def test_the_plugin_leaves_losses_and_updates_as_they_are(files, tmp_path, model, ranks, flags, record_property):
    common = {"model": files[model], "dataset": files["videos"], "steps_per_generation": 2, "lr": 0.05}
    flags = common | {"tuner_type": "lora"} | flags
    (logs, updates), (stock_logs, stock_updates) = (
        run_ranks(ranks, two_steps, tmp_path, plugin, flags)[-1] for plugin in (True, False)
    )
    assert stock_logs[1]["kl"] > 1e-5
    for ours, stock in zip(logs, stock_logs, strict=True):
        assert ours == pytest.approx(stock, rel=1e-4, abs=1e-6)
    errors = differences(updates, stock_updates)
    assert_small(errors, record_property)
