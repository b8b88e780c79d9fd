"""`nemo_rl.algorithms.grpo.setup`, with our policy."""

import logging
from functools import wraps
from typing import Any

from vlkernels.integrations.nemo_rl.options import check_options
from vlkernels.integrations.nemo_rl.policy import Policy  # first, since it checks the hooks

# isort: split
from nemo_rl.algorithms import grpo as stock
from nemo_rl.algorithms.opd import is_opd_enabled
from nemo_rl.models.policy import lm_policy

_logger = logging.getLogger("nemo_rl.vlkernels")
_stock_setup = stock.setup


def install(script: str) -> None:
    """Put `setup` in the place of NeMo-RL's, and speak up if the script makes its policy in another way."""
    stock_init = lm_policy.Policy.__init__

    @wraps(stock_init)
    def init(policy: Any, *args: Any, **kwargs: Any) -> None:
        lm_policy.Policy.__init__ = stock_init  # the first policy is the one that trains
        if not isinstance(policy, Policy):
            _logger.warning(
                f"vlkernels: prompts are not shared, because {script} makes its {type(policy).__name__} without "
                "nemo_rl.algorithms.grpo.setup. It trains as it would without vlkernels; to share prompts, use "
                "examples/run_grpo.py or run_vlm_grpo.py"
            )
        stock_init(policy, *args, **kwargs)

    stock.setup, lm_policy.Policy.__init__ = setup, init


def setup(
    master_config: Any,
    tokenizer: Any,
    dataset: Any,
    val_dataset: Any,
    processor: Any = None,
    policy_factory: Any = None,
) -> Any:
    """As NeMo-RL's. Where the old policy's pass cannot change the loss, it sets `loss_fn.force_on_policy_ratio`."""
    if policy_factory is not None:
        raise ValueError(
            "vlkernels makes the policy itself, so it cannot serve data_plane.enabled=true or another policy_factory; "
            "turn that off, or pass NeMo-RL's own setup a factory that makes a vlkernels.integrations.nemo_rl.Policy"
        )
    check_options(master_config.policy)
    if _is_on_policy(master_config):
        master_config.loss_fn.force_on_policy_ratio = True
    return _stock_setup(master_config, tokenizer, dataset, val_dataset, processor, Policy)


def _is_on_policy(config: Any) -> bool:
    """The driver has no model to ask, so noise in training is read off the config."""
    grpo, loss, megatron = config.grpo, config.loss_fn, config.policy["megatron_cfg"]
    adapters, fp8 = megatron.get("peft") or {}, megatron.get("fp8_cfg") or {}
    return (
        config.policy["train_global_batch_size"] == grpo.num_prompts_per_step * grpo.num_generations_per_prompt
        and not (adapters.get("enabled") and adapters.get("dropout"))
        and not (fp8.get("enabled") or megatron.get("model_overrides"))
        and not (grpo.async_grpo and grpo.async_grpo.enabled)
        # These read the old log-probs outside the ratio, or refuse the option.
        and grpo.seq_logprob_error_threshold is None
        and not (loss.use_kl_in_reward or loss.use_cispo or is_opd_enabled(config))
    )
