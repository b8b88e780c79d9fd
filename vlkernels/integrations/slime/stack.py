"""The releases of slime that the adapter works with, and what it uses of them."""

from vlkernels.frameworks.hooks import Host
from vlkernels.frameworks.requirements import MEGATRON, TRANSFORMER_ENGINE, TRANSFORMERS, Hooks, Package

SLIME = Host("slime", ("0.3.0", "0.3.1"), source="THUDM/slime at v0.3.0, v0.3.1 or commit 624b824")
_BACKEND = "slime.backends.megatron_utils"
HOOKS = (
    f"{_BACKEND}.actor.process_rollout_data(args, rollout_data_ref, dp_rank, dp_size)",
    f"{_BACKEND}.actor.get_log_probs_and_entropy",
    f"{_BACKEND}.actor.forward_only",
    f"{_BACKEND}.cp_utils.slice_log_prob_with_cp",
    f"{_BACKEND}.data.DataIterator(rollout_data, micro_batch_indices)",
    f"{_BACKEND}.loss.get_log_probs_and_entropy",
    f"{_BACKEND}.model.get_batch",
    f"{_BACKEND}.model.get_model",
    f"{_BACKEND}.model.loss_function(args, batch, num_microbatches, step_global_batch_size, logits)",
    f"{_BACKEND}.model_provider._get_model_provider_func(args, role)",
)
ROLLOUT_HOOKS = (
    "slime.rollout.sglang_rollout._prepare_prompt_ids(sample, tokenizer, processor)",
    "slime.rollout.sglang_rollout.GenerateState",
)
_CURE = "use slime's image, or pip install -e a checkout of THUDM/slime; the slime on PyPI is another project"
STACK = (
    TRANSFORMERS,
    Package(MEGATRON, "megatron.core", cure=_CURE),
    TRANSFORMER_ENGINE,
    Package(SLIME, "slime.backends", cure=_CURE),
    Hooks(SLIME, (*HOOKS, *ROLLOUT_HOOKS), _CURE),
)
