"""verl's FSDP2 engine on models of no tuned family, with the switch on against off."""

import instruments.hosts.verl_environment  # noqa: F401

# isort: split
from types import SimpleNamespace

import pytest
import torch
import transformers

from instruments.generic_models import TEXT, generic_model, generic_prompt
from instruments.hosts.verl_run import batch_of, new_worker, switch_on
from tests.integrations.trainers.comparing import assert_small
from tests.integrations.trainers.verl_updates import errors_of, messages, run_side, sizes_at, update
from tests.support.ranks import run_ranks
from vlkernels.models.small import small_processor

GROUP = 4
PADDED = {"model": {"use_remove_padding": False}}  # or verl's own attention of Qwen2-VL needs flash-attn


def saved(folder, config):
    generic_model(config).save_pretrained(folder)
    tokenizer = small_processor().tokenizer
    tokenizer.pad_token, tokenizer.eos_token = tokenizer.convert_ids_to_tokens([0, 2])  # verl copies their ids
    tokenizer.save_pretrained(folder)
    return str(folder)


def rows_of(model, name, uid, frames):
    """Make what verl's agent loop stores for one prompt. `model` is the engine's."""
    prompt, random, rows = generic_prompt(name, uid, frames, words=20 + uid), torch.Generator().manual_seed(uid), []
    media = {key: value for key, value in prompt.items() if "pixel" in key or "grid" in key}
    for sibling in range(GROUP):
        response = torch.randint(3, 90, (3 + 2 * sibling + uid,), generator=random)
        ids, noise = torch.cat([prompt["input_ids"][0], response]), torch.randn(3, len(response), generator=random)
        positions = torch.arange(len(ids))
        if name == "qwen2_vl":
            types = 2 * (ids == model.config.video_token_id).long()
            axes, _ = model.model.get_rope_index(ids[None], types[None], video_grid_thw=media.get("video_grid_thw"))
            positions = torch.cat([positions[None], axes[:, 0]])
        row = {"uid": f"group{uid}", "prompts": prompt["input_ids"][0], "responses": response, "input_ids": ids}
        row |= {"advantages": noise[0], "old_log_probs": noise[1] / 2 - 5, "ref_log_prob": noise[2] / 2 - 5}
        row |= dict.fromkeys(("response_mask", "loss_mask"), torch.ones_like(response))
        rows.append(row | {"position_ids": positions, "multi_modal_inputs": media})
    return rows


def one_update(rank, on, folder, name, options):
    if on:
        switch_on()
    lines, worker = messages(), new_worker(folder, **options)
    at_start, module, replica = list(lines), worker.engine.module, worker.engine.get_data_parallel_rank()
    tokens = sizes_at(module, "layers.0.input_layernorm")
    rows = [row for uid in (2 * replica, 2 * replica + 1) for row in rows_of(module, name, uid, frames=1 + uid)]
    result = update(worker, batch_of(rows, worker, micro_batch_size_per_gpu=2))
    shared = sum(len(row["responses"]) + len(row["prompts"]) / GROUP for row in rows)
    forwards = {path: part.forward.__module__ for path, part in module.named_modules()}
    return SimpleNamespace(result=result, at_start=at_start, lines=lines, work=sum(tokens) / shared, forwards=forwards)


@pytest.mark.parametrize(
    ("name", "replicas", "cp", "options"),
    [
        ("llama", 2, 1, {}),
        pytest.param("granite", 1, 2, {"model": {"lora_rank": 4}}, marks=pytest.mark.slow),
        pytest.param("qwen2_vl", 2, 1, PADDED, marks=pytest.mark.slow),
    ],
    ids=["llama dp2", "granite lora cp2", "qwen2-vl dp2"],
)
def test_an_update_equals_verls_own(name, replicas, cp, options, tmp_path, record_property):
    folder = saved(tmp_path, name)
    on, *_ = run_side(True, replicas * cp, one_update, folder, name, options | {"ulysses_sequence_parallel_size": cp})
    off, *_ = run_side(False, replicas, one_update, folder, name, options)
    assert len(on.lines) == 1 and "vlkernels is on in verl's FSDP2 engine" in on.lines[0], on.lines
    assert on.work * cp == pytest.approx(1, abs=0.05) and off.work > 2  # each prompt runs once
    assert name != "qwen2_vl" or any("visual" in key and value.any() for key, value in off.result[0].items())
    assert_small(errors_of(name, on.result, off.result), record_property)


@pytest.mark.parametrize(
    ("config", "cause", "is_known_at_start"),
    [
        (transformers.Gemma2Config(**TEXT, head_dim=16), "gemma2", True),
        (transformers.MistralConfig(**TEXT, sliding_window=32), "past 32", False),
    ],
    ids=["refused by its check", "past its window"],
)
def test_a_model_that_cannot_share_says_why_and_is_stock(config, cause, is_known_at_start, tmp_path, record_property):
    folder = saved(tmp_path, config)
    (on,), (off,) = (run_side(switch, 1, one_update, folder, "llama", {}) for switch in (True, False))
    (line,) = on.lines
    assert "prompts are not shared, because" in line and cause in line and bool(on.at_start) == is_known_at_start
    assert on.forwards == off.forwards
    assert_small(errors_of(cause, on.result, off.result), record_property)


def beside_a_stock_engine(rank, folder):
    from verl.models.transformers.monkey_patch import apply_monkey_patch

    switch_on()
    lines, worker = messages(), new_worker(folder, **PADDED)
    apply_monkey_patch(generic_model("qwen2_vl"), use_remove_padding=False)  # as a critic's engine does
    update(worker, batch_of(rows_of(worker.engine.module, "qwen2_vl", 0, frames=1), worker))
    return lines, worker.engine.shares, new_worker(folder, **PADDED).engine.shares


def test_verls_patches_of_another_model_in_the_process_stop_the_sharing(tmp_path):
    (((line,), *shares),) = run_ranks(1, beside_a_stock_engine, saved(tmp_path, "qwen2_vl"))
    assert "has had verl replace" in line and not any(shares)
