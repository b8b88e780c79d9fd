"""Our GRPO trainer under real DeepSpeed on two gloo ranks, against TRL's own under DDP."""

import os
from unittest.mock import patch

import pytest
from torch.utils._python_dispatch import _disable_current_modes

from instruments.hosts.trl_run import allow_deepspeed_on_cpu, deepspeed_gradients, join_ranks
from tests.integrations.trainers.comparing import assert_small, differences
from tests.integrations.trl.budgets import packs_of
from tests.integrations.trl.runs import ours, stock_replaying
from tests.support.ranks import run_ranks
from vlkernels.training.gradient_cache import GradientCache
from vlkernels.training.waves import Waves

UNEVEN = {"num_generations": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}


def zero(stage, **options):
    sizes = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    optimization = {"stage": stage, "reduce_bucket_size": 20_000, **options}  # many buckets, as for a large model
    config = sizes | {"zero_optimization": optimization, "gradient_clipping": "auto"}
    return {"deepspeed": config | {"zero_force_ds_cpu_optimizer": False}, "use_cpu": False}


@_disable_current_modes()
def _compare(rank, files):
    join_ranks(rank, 2)
    allow_deepspeed_on_cpu()
    rows, errors = files["rows"], {}
    offloaded = zero(2, offload_optimizer={"device": "cpu"})
    cases = {
        "kept prompts, with text on one rank": (zero(2), None, {"rows": rows[2:4], "gradient_accumulation_steps": 2}),
        "waves and a reference, uneven": (offloaded, 80, UNEVEN | {"rows": rows[1:], "beta": 0.1, "max_steps": 2}),
        "gradient caching": (zero(1, overlap_comm=True), 100, {"with_lora": True, "num_iterations": 2, "max_steps": 2}),
    }
    for name, (deepspeed, max_tokens, case) in cases.items():
        case |= {"ddp_backend": "gloo"}
        with (
            packs_of(max_tokens, waves=name != "gradient caching"),
            deepspeed_gradients() as steps,
            patch.object(Waves, "train", autospec=True, side_effect=Waves.train) as train,
            patch.object(GradientCache, "keep", autospec=True, side_effect=GradientCache.keep) as keep,
        ):
            (run := ours(files, **case, **deepspeed)).trainer.train()
        assert type(run.trainer.model_wrapped).__name__ == "DeepSpeedEngine"
        ways = {"kept" if call.args[0].kept else "waves" for call in train.call_args_list}
        assert (ways or {"gradient" if keep.called else "plain"}) == {name.split()[0]}
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
        (stock := stock_replaying(run, files, **case)).trainer.train()
        for step, pair in enumerate(zip(steps, stock.gradients, strict=True)):
            errors |= {f"{name}, step {step}: {weight}": error for weight, error in differences(*pair).items()}
    with pytest.raises(ValueError, match="ZeRO-3: set the stage to 2"):
        ours(files, **zero(3))
    return errors


def test_zero_1_and_2_and_the_refusal_of_3(files, record_property):
    for errors in run_ranks(2, _compare, files, check=False):
        assert_small(errors, record_property)
