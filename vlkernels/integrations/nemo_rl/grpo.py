"""`nemo_rl.algorithms.grpo.setup`, with our policy."""

from typing import Any

from vlkernels.integrations.nemo_rl.options import check_options
from vlkernels.integrations.nemo_rl.policy import Policy  # first, since it checks the hooks

# isort: split
from nemo_rl.algorithms import grpo as stock
from nemo_rl.algorithms.opd import is_opd_enabled

_stock_setup = stock.setup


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
