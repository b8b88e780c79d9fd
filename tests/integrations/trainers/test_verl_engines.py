"""verl's real worker, engines and loss, with the switch on against off. Each side has processes of its own."""

import instruments.hosts.verl_environment  # noqa: F401

# isort: split
import os
from importlib import import_module

import pytest
import torch
from verl.models.mcore.bridge import AutoBridge  # noqa: F401
from verl.utils import fsdp_utils
from verl.workers.utils.padding import no_padding_2_padding

from instruments.hosts import absent_packages, fla_stand_ins
from instruments.hosts.verl_run import (
    batch_of,
    group_rows,
    new_worker,
    save_model,
    set_loss,
    switch_on,
)
from tests.integrations.trainers.comparing import assert_small
from tests.integrations.trainers.families import save_family
from tests.integrations.trainers.verl_updates import LOSS_MODES, errors_of, messages, run_side, sizes_at, update
from tests.support.models import new_qwen2_model, processor
from tests.support.ranks import run_ranks

absent_packages.install()
import_module("megatron.bridge.training.config")  # here, so that the ranks need not each import it

PAIRS = {"micro_batch_size_per_gpu": 2}
BY_TOKENS = {"use_dynamic_bsz": True}  # these micro-batches mix the groups
LORA = {"lora_rank": 4, "exclude_modules": ".*visual.*"}
PADDED = {"use_remove_padding": False}  # or verl's own attention of Qwen2.5-VL needs flash-attn
UNFROZEN = {"freeze_language_model": False, "freeze_vision_model": False}
Z_LOSS = {"moe_z_loss_coeff": 0.1, "calculate_per_token_loss": True}  # Bridge sets the second under CP
EACH_MODE = [(mode, PAIRS) for mode in LOSS_MODES]
MIXED = [("seq-mean-token-sum-norm", BY_TOKENS), ("token-mean", BY_TOKENS), ("token-mean", {})]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    kinds = {"video": {}, "text": {"text": True}, "moe": {"experts": 4, "moe_intermediate_size": 48}}
    # At the usual epsilon the gated norm magnifies fp32's rounding, on both sides, to nearly the whole tolerance.
    kinds["qwen3.5"] = {"recurrent": True, "rms_norm_eps": 1e-3}
    saved = {name: save_model(tmp_path_factory.mktemp("verl"), **options) for name, options in kinds.items()}
    saved |= {name: str(save_family(tmp_path_factory.mktemp("verl"), name)) for name in ("qwen2.5-vl", "qwen3.5-moe")}
    saved["qwen2.5"] = str(tmp_path_factory.mktemp("verl"))
    new_qwen2_model("cpu", vocab_size=384).save_pretrained(saved["qwen2.5"])
    processor().tokenizer.save_pretrained(saved["qwen2.5"])
    return saved


def rows_of(worker):
    """Groups of uneven size, one with a tool's turn and one of text. The replicas have unequal numbers of packs."""
    model = worker.model_config
    if model.hf_config.model_type == "qwen2_5_vl":  # verl's own forward fails on a micro-batch without pixels
        return group_rows(model, 0, 4, frames=12, tool=True, fps=0.5) + group_rows(model, 1, 4, sides=(84, 140))
    if worker.engine.get_data_parallel_rank():
        return group_rows(model, 3, 6, frames=6) + group_rows(model, 4, 2)
    return group_rows(model, 0, 4, tool=True) + group_rows(model, 1, 2, frames=0) + group_rows(model, 2, 2, frames=2)


def updates(rank, on, folder, cases, options):
    if on:
        switch_on()
    else:  # stock FSDP2 hangs if the tower is sharded apart, and one rank has a row with both an image and a video
        units = fsdp_utils._select_fsdp2_wrap_targets
        fsdp_utils._select_fsdp2_wrap_targets = lambda *args: [u for u in units(*args) if "Decoder" in type(u).__name__]
    if "strategy" in options:
        fla_stand_ins.install()
    lines, worker = messages(), new_worker(folder, **options)
    for module in worker.engine.module[0].modules() if "strategy" in options and not on else ():
        if "Merger" in type(module).__name__:  # Bridge 0.6 has the tanh form here; Transformers and we do not
            module.activation_func = torch.nn.functional.gelu
    for name, parameter in worker.engine.module.named_parameters() if "model" in options else ():
        if "lora_B" in name:  # or the other half of each adapter would get no gradient
            parameter.data.fill_(0.02)
    rows, found = rows_of(worker), {}
    scored = worker.infer_batch(batch := batch_of(rows, worker, compute_loss=False))
    mask = batch["response_mask"].to_padded_tensor(0)
    scores = scored is not None and [
        no_padding_2_padding(scored[name], batch) * mask for name in ("log_probs", "entropy")
    ]
    longest = {"max_token_len_per_gpu": 240 // options.get("ulysses_sequence_parallel_size", 1)}
    longest["max_token_len_per_gpu"] //= options.get("context_parallel_size", 1)
    for mode, batching in cases:
        set_loss(worker, mode)
        os.environ["VLKERNELS_PACK_SAMPLES"] = "3" if batching == BY_TOKENS else ""  # no pack can then hold them all
        found[mode, *batching] = update(worker, batch_of(rows, worker, **batching, **longest))
    return (scores, found) if scored is not None else None, lines


def compare(folder, cases, replicas, ranks, shared, layout, record_property):
    """The stock side is data-parallel only, since verl's own context parallelism needs a GPU's kernels."""
    on = run_side(True, ranks, updates, folder, cases, shared | layout)
    assert any("vlkernels is on in verl's" in line for line in on[0][1]) and len(on[0][1]) == 1, on[0][1]
    off = run_side(False, replicas, updates, folder, cases, shared)
    assert not off[0][1]
    errors = {}
    reported = ([result for result, _ in side if result] for side in (on, off))
    for replica, ((scores, found), (stock_scores, stock)) in enumerate(zip(*reported, strict=True)):
        errors[f"scores {replica}"] = (torch.stack(scores) - torch.stack(stock_scores)).abs().max().item()
        for case in stock:
            errors |= errors_of((replica, case), found[case], stock[case])
    assert_small(errors, record_property)


@pytest.mark.parametrize(
    ("model", "cases", "replicas", "cp", "options"),
    [
        ("video", EACH_MODE + MIXED, 1, 1, {}),
        ("video", EACH_MODE + MIXED, 2, 2, {}),
        ("video", MIXED, 2, 1, {"model": LORA}),
        ("text", MIXED, 1, 2, {}),
        ("moe", MIXED, 1, 1, {}),
        ("qwen3.5", MIXED[2:], 1, 2, {}),
        ("qwen2.5-vl", MIXED[1:2], 1, 2, {"model": PADDED}),
    ],
    ids=["one rank", "dp2 cp2", "lora dp2", "text cp2", "moe", "qwen3.5 cp2", "qwen2.5-vl cp2"],
)
def test_fsdp2(models, model, cases, replicas, cp, options, record_property):
    layout = {"ulysses_sequence_parallel_size": cp}
    if options.get("model") is PADDED:  # only the stock side needs that
        layout["model"] = {"use_remove_padding": True, "use_fused_kernels": True}
    compare(models[model], cases, replicas, replicas * cp, options, layout, record_property)


@pytest.mark.parametrize(
    ("model", "cases", "replicas", "layout", "settings"),
    [
        ("video", EACH_MODE + MIXED, 1, {}, UNFROZEN),
        ("video", EACH_MODE + MIXED, 2, {"context_parallel_size": 2}, UNFROZEN),
        ("video", MIXED, 1, {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}, UNFROZEN),
        ("text", MIXED, 2, {}, {"calculate_per_token_loss": True}),
        ("moe", MIXED, 1, {}, UNFROZEN),
        ("qwen2.5", MIXED[1:2], 1, {}, {}),
        ("qwen2.5-vl", MIXED[2:], 1, {"tensor_model_parallel_size": 2}, UNFROZEN | {"mrope_section": [2, 2, 4]}),
        ("moe", MIXED[1:2], 1, {"context_parallel_size": 2}, UNFROZEN | Z_LOSS),
        ("qwen3.5-moe", MIXED[2:], 1, {}, UNFROZEN),
    ],
    ids=[
        "one rank",
        "dp2 cp2",
        "tp2 pp2",
        "text dp2 per token",
        "moe",
        "qwen2.5",
        "qwen2.5-vl tp2",
        "z-loss cp2",
        "qwen3.5",
    ],
)
def test_megatron(models, model, cases, replicas, layout, settings, record_property):
    shared = {"strategy": "megatron", "override_transformer_config": settings}
    compare(models[model], cases, replicas, replicas * 2 ** len(layout), shared, layout, record_property)


def megatron_generation(rank, folder):
    switch_on()
    frozen = {"freeze_language_model": False, "freeze_vision_model": True, "freeze_vision_projection": True}
    workers = [new_worker(folder, "megatron", override_transformer_config=frozen, forward_only=only) for only in (1, 0)]
    patches = [sizes_at(worker.engine.module[0], "patch_embed") for worker in workers]
    for worker in workers:
        worker.infer_batch(batch_of(group_rows(worker.model_config, 0, 4), worker, compute_loss=False))
    worker.train_mini_batch(batch_of(group_rows(worker.model_config, 0, 4), worker))
    return sum(map(sum, patches))


def test_megatrons_frozen_tower_runs_once_for_the_reference_and_the_actor(models):
    assert run_ranks(1, megatron_generation, models["video"]) == [2 * 4 * 6]
