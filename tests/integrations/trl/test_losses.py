"""A subclass's loss trains the gradient of the value that it logs, or is refused."""

import pytest
import torch

from instruments.hosts.trl_run import StockWithVideo, allow_fsdp_on_cpu, join_ranks
from tests.integrations.trainers.comparing import assert_small
from tests.integrations.trl.runs import compared, ours
from tests.support.ranks import run_ranks
from vlkernels.integrations.trl import GRPOTrainer

SMALL = {"gradient_accumulation_steps": 2, "activation_checkpointing": False}


class PerPromptToken:
    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs) * inputs["prompt_mask"].sum() / 100


class WithPenalty:
    """On the model that the loss is given, and on a weight that the trainer holds itself."""

    def compute_loss(self, model, inputs, **keywords):
        norms = sum(weight.square().sum() for name, weight in model.named_parameters() if "q_norm" in name)
        held = self.optimizer.param_groups[0]["params"][-1]
        scale = inputs["completion_mask"].sum() / 1000  # so that the ranks' terms differ
        return super().compute_loss(model, inputs, **keywords) + scale * (norms + held.square().sum())


class OverAllRanks:
    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs) / self.accelerator.gather(inputs["completion_mask"].sum()).sum()


class Counting:
    calls = 0

    def _compute_loss(self, model, inputs):
        self.calls += 1
        return super()._compute_loss(model, inputs) / self.calls


class Reweighted:
    def _prepare_inputs(self, batch):
        return (batch := super()._prepare_inputs(batch)) | {"advantages": batch["advantages"].abs()}


class WithoutThePrompt:
    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs | {"prompt_mask": torch.zeros_like(inputs["prompt_mask"])})


def subclass(mixin, base=GRPOTrainer):
    return type(mixin.__name__, (mixin, base), {})


def errors_of(mixin, files, **case):
    return compared(files, kind=subclass(mixin), stock_kind=subclass(mixin, StockWithVideo), **SMALL | case)[0]


@pytest.mark.parametrize("mixin", [PerPromptToken, WithPenalty, OverAllRanks])
def test_on_one_rank(files, mixin, record_property):
    assert_small(errors_of(mixin, files), record_property)


@pytest.mark.parametrize(
    ("mixin", "message"),
    [(Counting, "log one loss and train another"), (Reweighted, "log one loss"), (WithoutThePrompt, "own micro-batch")],
)
def test_refused_before_the_optimizers_step(files, mixin, message):
    run = ours(files, kind=subclass(mixin), **SMALL)
    with pytest.raises(ValueError, match=message):
        run.trainer.train()
    assert not run.gradients


def _on_two_ranks(rank, files):
    join_ranks(rank, 2)
    errors, ddp = {}, {"ddp_backend": "gloo"}
    for mixin, cp_size in ((WithPenalty, 1), (WithPenalty, 2), (PerPromptToken, 2)):
        found = errors_of(mixin, files, options={"cp_size": cp_size}, **ddp)
        errors |= {f"{mixin.__name__} at CP{cp_size}: {name}": error for name, error in found.items()}
    with pytest.raises(ValueError, match="may not gather across ranks"):
        ours(files, kind=subclass(OverAllRanks), **SMALL, **ddp).trainer.train()
    allow_fsdp_on_cpu()
    with pytest.raises(ValueError, match="FSDP a loss cannot read the weights"):
        ours(files, kind=subclass(WithPenalty), fsdp=True, **SMALL, **ddp).trainer.train()
    return errors


@pytest.mark.slow
def test_on_two_ranks(files, record_property):
    for errors in run_ranks(2, _on_two_ranks, files, check=False):
        assert_small(errors, record_property)
