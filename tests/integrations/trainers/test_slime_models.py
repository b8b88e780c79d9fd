"""slime's own Qwen3.5, from its own flags, spec and loader, on a pack against Transformers."""

# ruff: noqa: I001
from tests.integrations.trainers import slime_run  # first: it skips this file without slime

import pytest
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed.finalize_model_grads import _allreduce_non_tensor_model_parallel_grads

from instruments.hosts import fla_stand_ins
from tests.integrations.trainers.comparing import assert_small, differences, stock_model
from tests.integrations.trainers.families import COMPLETIONS, prompt_for, run_stock, save_family, weighted_sum
from tests.support.ranks import run_ranks
from vlkernels.backends.megatron.slime_models import adopt_native
from vlkernels.integrations.megatron import completion_logprobs

pytest.importorskip("slime_plugins.models.qwen3_5_vl")
FLAGS = """
    --apply-layernorm-1p --attention-output-gate --rotary-percent 0.5 --make-vocab-size-divisible-by 8
    --tensor-model-parallel-size 2 --sequence-parallel --context-parallel-size 2
    --rollout-batch-size 1 --n-samples-per-prompt 4 --global-batch-size 4
"""
SPECS = {"vision": "qwen3_5_vl get_qwen3_5_vl_model_provider", "text": "qwen3_5 get_qwen3_5_spec"}


def against_transformers(_, folder, scratch):
    from megatron.training.global_vars import set_args
    from slime.backends.megatron_utils.hf_to_megatron import load_hf_weights
    from slime.backends.megatron_utils.model_provider import get_model_provider_func

    fla_stand_ins.install()
    parallel_state.initialize_model_parallel(2, context_parallel_size=2, expert_tensor_parallel_size=1)
    errors = {}
    for kind, spec in SPECS.items():
        set_args(args := slime_run.parse(folder, 4, f"{FLAGS} --ref-load {folder} --spec slime_plugins.models.{spec}"))
        stock, model = stock_model(folder), get_model_provider_func(args)()
        load_hf_weights(args, [model], folder)
        adopt_native(model, stock.config, 48)
        prompt = prompt_for(stock.config if kind == "vision" else stock.config.text_config)
        got = completion_logprobs(model, [prompt], [COMPLETIONS])
        weighted_sum(got).backward()
        errors[f"{kind}: log-probs"] = (got - run_stock(stock, prompt)).abs().max().item()

        model.ddp_config = DistributedDataParallelConfig()
        _allreduce_non_tensor_model_parallel_grads([model], model.config)
        gradients = {f"{kind}: {name}": parameter.grad for name, parameter in model.named_parameters()}
        for gradient in gradients.values():
            dist.all_reduce(gradient, group=parallel_state.get_context_parallel_group())
        for parameter in stock.parameters():  # so that slime's loader gives each rank its part of the gradients
            parameter.data = parameter.data * 0 if parameter.grad is None else parameter.grad
        stock.save_pretrained(scratch / kind)  # on the first rank
        dist.barrier()
        load_hf_weights(args, [model], scratch / kind)
        errors |= differences(gradients, dict(zip(gradients, model.parameters(), strict=True)))
    return errors


def test_logprobs_and_gradients_equal_transformers(tmp_path, record_property):
    for errors in run_ranks(4, against_transformers, save_family(tmp_path, "qwen3.5"), tmp_path):
        assert_small(errors, record_property)
