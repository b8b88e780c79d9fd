"""Qwen3.5 and Qwen2.5 from Megatron-Bridge's providers against Transformers, and a z-loss against Megatron's own."""

import os
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from megatron.bridge import AutoBridge
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.distributed.finalize_model_grads import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from packaging.version import Version

from instruments.budgets import budget_for_step
from instruments.hosts import fla_stand_ins
from tests.integrations.trainers.comparing import assert_small, by_checkpoint_name, differences, stock_model
from tests.integrations.trainers.families import (
    COMPLETIONS,
    by_module_name,
    prompt_for,
    run_stock,
    save_family,
    weighted_sum,
)
from tests.integrations.trainers.test_bridge import provider_for, reduced_gradients
from tests.support.ranks import run_ranks
from vlkernels.backends.megatron.backend import MegatronBackend
from vlkernels.frameworks.requirements import BRIDGE
from vlkernels.integrations.megatron import completion_logprobs, encode_prompt, patch_provider


def exported(bridge, model, value_of):
    for parameter in model.parameters():
        parameter.data = value_of(parameter)
    return {name: value.clone() for name, value, *_ in bridge.export_hf_weights([model], show_progress=False)}


def against_transformers(folder, level, tp, cp, pp, sp):
    """One pack through Megatron's schedule and DDP, at a level of the checkpoint policy or with a named budget."""
    os.environ["VLKERNELS_ACTIVATION_BUDGET"] = level if isinstance(level, str) else "1GiB"  # off: all is recomputed
    bridge, stock = AutoBridge.from_hf_pretrained(folder), stock_model(folder)
    options = {"pipeline_model_parallel_size": pp, "pipeline_dtype": torch.float32, "calculate_per_token_loss": True}
    options |= {"variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall", "batch_p2p_sync": False}
    if hasattr(stock.config, "vision_config"):  # Qwen2.5-VL's provider has the published sections, whatever the config
        options["mrope_section"] = stock.config.text_config.rope_parameters["mrope_section"]
    provider = patch_provider(provider_for(bridge, tp, cp, sequence_parallel=sp, **options), vision_chunk=48)
    stage = parallel_state.get_pipeline_model_parallel_rank()
    model = provider.provide(stage == 0, stage == pp - 1)
    model.model_type, model.config.finalize_model_grads_func = None, finalize_model_grads
    bridge.load_hf_weights([model])
    wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    prompt, held = prompt_for(stock.config), []
    model.decoder.register_forward_hook(lambda _, __, hidden: held.append(len(hidden)))

    def loss(logprobs):
        count = torch.tensor(parallel_state.get_context_parallel_rank() == 0, dtype=torch.int)
        return weighted_sum(logprobs), count, logprobs.detach()

    step = partial(
        get_forward_backward_func(),
        forward_step_func=lambda _, model: (completion_logprobs(model, [prompt], [COMPLETIONS]), loss),
        data_iterator=None,
        model=[wrapped],
        num_microbatches=1,
        seq_length=1,
        micro_batch_size=1,
    )
    with nullcontext() if isinstance(level, str) else budget_for_step(level):
        got = step()
    if "qwen2.5-vl" in folder.name and pp == 1:  # once its tower is frozen, the features are kept
        model.visual.requires_grad_(False)
        kept = encode_prompt(model, prompt)
        assert kept is not prompt
        with torch.no_grad():
            torch.testing.assert_close(completion_logprobs(model, [kept], [COMPLETIONS]), got[0])
    tokens = prompt["input_ids"].shape[1] + sum(map(len, COMPLETIONS))
    assert held[0] <= -(-tokens // (cp * (tp if sp else 1)))  # the prompt ran once
    wanted = run_stock(stock, prompt)
    gradients = exported(bridge, model, lambda parameter: parameter.main_grad)
    offsets = exported(bridge, model, torch.zeros_like)  # Bridge adds 1 to a zero-centred norm
    gradients = by_module_name({name: gradients[name] - offsets[name] for name in gradients})
    errors = differences(gradients, by_checkpoint_name(stock))
    return errors | ({"log-probs": (got[0] - wanted).abs().max().item()} if stage == pp - 1 else {})


def each_family(_, cases, tp, cp, pp, sp):
    fla_stand_ins.install()
    parallel_state.initialize_model_parallel(tp, pp, context_parallel_size=cp, expert_tensor_parallel_size=1)
    return {
        f"{folder.name}: {name}": error
        for folder, budget in cases
        for name, error in against_transformers(folder, budget, tp, cp, pp, sp).items()
    }


LAYOUTS = {
    "TP2 SP CP2": (
        (2, 2, 1, True),
        {"qwen3.5": "off", "qwen3.5-moe": 7, "qwen3.5-text": "auto", "qwen2.5": "auto", "qwen2.5-vl": "off"},
    ),
    "TP2 PP2": ((2, 1, 2, False), {"qwen3.5": "auto", "qwen2.5-vl": "auto"}),
}


@pytest.mark.parametrize(("layout", "budgets"), LAYOUTS.values(), ids=LAYOUTS)
def test_logprobs_and_gradients_equal_transformers(tmp_path, layout, budgets, record_property):
    skipped = "qwen3.5-text" if Version(BRIDGE.version) >= Version("0.8") else None  # it has no provider there
    cases = [(save_family(tmp_path, name), budget) for name, budget in budgets.items() if name != skipped]
    for errors in run_ranks(4, each_family, cases, *layout):
        assert_small(errors, record_property)


def z_loss_errors(rank, folder):
    """Of the z-loss alone, from a pack and from Megatron's own forward on the two samples."""
    parallel_state.initialize_model_parallel(2, context_parallel_size=2, expert_tensor_parallel_size=1)
    bridge, errors = AutoBridge.from_hf_pretrained(folder), {}
    prompt, tails = torch.arange(100, 121)[None], torch.arange(22).view(2, 11)  # the pack is padded
    pieces = torch.arange(32).chunk(4)
    mine = torch.cat([pieces[rank // 2], pieces[-1 - rank // 2]])
    ids = torch.cat([prompt.expand(2, -1), tails], 1)[:, mine]
    runs = (
        lambda model: completion_logprobs(model, [{"input_ids": prompt}], [list(tails)]),
        lambda m: m(ids, None, None),
    )
    for per_token in (False, True):
        results = []
        for run in runs:
            provider = provider_for(bridge, 2, 2, moe_z_loss_coeff=0.5, calculate_per_token_loss=per_token)
            model = patch_provider(provider).provide(True, True)
            bridge.load_hf_weights([model])
            assert MegatronBackend(model).has_balance_loss
            get_moe_metrics_tracker().clear()
            (run(model).sum() * 0).backward()
            logged = get_moe_metrics_tracker().metrics["z_loss"].values.clone()
            torch.distributed.all_reduce(logged)
            results.append((reduced_gradients(bridge, model), {"logged": logged}))
        for got, wanted in zip(*results, strict=True):
            errors |= {f"{name}, {per_token=}": error for name, error in differences(got, wanted).items()}
    return errors


def test_a_pack_has_the_z_loss_of_its_samples(checkpoints, record_property):
    assert_small(run_ranks(4, z_loss_errors, checkpoints / "text-moe")[0], record_property)
