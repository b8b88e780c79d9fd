"""`nemo_rl.algorithms.grpo.setup`, with our policy."""

import logging
from typing import Any

from vlkernels.frameworks.wrapping import Function, around
from vlkernels.integrations.nemo_rl.options import check_options
from vlkernels.integrations.nemo_rl.policy import Policy  # first, since it checks the hooks
from vlkernels.training.on_policy import needs_old_pass

# isort: split
from nemo_rl.algorithms import grpo as stock
from nemo_rl.algorithms.opd import is_opd_enabled
from nemo_rl.models.policy import lm_policy

_logger = logging.getLogger("nemo_rl.vlkernels")
_stock_setup = stock.setup


def install(script: str) -> None:
    """Put `setup` in the place of NeMo-RL's, and speak up if the script makes its policy in another way.

    NeMo-RL's hook is `setup`'s `policy_factory`, which `setup` here uses. A script offers no way to pass it.
    """

    @around(lm_policy.Policy, "__init__")
    def init(stock_init: Function, policy: lm_policy.Policy, /, *args: object, **kwargs: object) -> None:
        lm_policy.Policy.__init__ = stock_init  # the first policy is the one that trains
        if not isinstance(policy, Policy):
            _logger.warning(
                f"vlkernels: prompts are not shared, because {script} makes its {type(policy).__name__} without "
                "nemo_rl.algorithms.grpo.setup. It trains as it would without vlkernels; to share prompts, use "
                "examples/run_grpo.py or run_vlm_grpo.py"
            )
        stock_init(policy, *args, **kwargs)

    stock.setup = setup


def setup(
    master_config: "stock.MasterConfig",
    tokenizer: object,
    dataset: object,
    val_dataset: object,
    processor: object = None,
    policy_factory: Function | None = None,
) -> Any:
    """Do as NeMo-RL's `setup` does, and set `loss_fn.force_on_policy_ratio` if the old pass cannot change the loss."""
    if policy_factory is not None:
        raise ValueError(
            "vlkernels makes the policy itself, so it does not support data_plane.enabled=true or another "
            "policy_factory; turn that off, or pass NeMo-RL's own setup a factory that makes a "
            "vlkernels.integrations.nemo_rl.Policy"
        )
    check_options(master_config.policy)
    if _is_on_policy(master_config):
        master_config.loss_fn.force_on_policy_ratio = True
    return _stock_setup(master_config, tokenizer, dataset, val_dataset, processor, Policy)


def _is_on_policy(config: "stock.MasterConfig") -> bool:
    """Decide from the config alone, since the driver has no model to ask."""
    loss, megatron = config.loss_fn, config.policy["megatron_cfg"]
    grpo = dict(config.grpo)  # a mapping in v0.7.0, and a Pydantic model later
    generated = grpo["num_prompts_per_step"] * grpo["num_generations_per_prompt"]
    updates, leftover = divmod(generated, config.policy["train_global_batch_size"])
    if leftover or dict(grpo.get("async_grpo") or {}).get("enabled"):
        return False
    adapters, fp8 = megatron.get("peft") or {}, megatron.get("fp8_cfg") or {}
    noise = adapters.get("enabled") and adapters.get("dropout"), fp8.get("enabled"), megatron.get("model_overrides")
    # These read the old log-probs outside the ratio, or refuse the option.
    readers = (
        grpo.get("seq_logprob_error_threshold") is not None,
        loss.use_kl_in_reward,
        loss.use_cispo,
        is_opd_enabled(config),
    )
    return not needs_old_pass(None, updates, any(readers), noisy=any(noise))
