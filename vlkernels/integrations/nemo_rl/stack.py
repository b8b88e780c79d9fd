"""The commit of NeMo-RL that the adapter works with, and what it uses of it."""

from vlkernels.frameworks.hooks import Host
from vlkernels.frameworks.requirements import BRIDGE, MEGATRON, TRANSFORMER_ENGINE, TRANSFORMERS, Hooks, Package

NEMO_RL = Host("nemo-rl", ("0.6",), source="NVIDIA-NeMo/RL at commit 7ea279a", source_only=True)
_POLICY = "nemo_rl.models.policy.lm_policy.Policy"
# The driver's environment has no Megatron, so each side checks its own.
DRIVER_HOOKS = (
    f"{_POLICY}._shard_for_train(self, data, batch_size)",
    f"{_POLICY}._shard_for_logprob(self, data)",
    "nemo_rl.data.multimodal_utils.PackedTensor.iter_logical_segments",
    "nemo_rl.distributed.ray_actor_environment_registry.ACTOR_ENVIRONMENT_REGISTRY",
    "nemo_rl.algorithms.grpo.setup(master_config, tokenizer, dataset, val_dataset, processor, policy_factory)",
)
WORKER_MODULE = "nemo_rl.models.policy.workers.megatron_policy_worker"
WORKER_HOOKS = (
    f"{WORKER_MODULE}.MegatronPolicyWorkerImpl",
    f"{WORKER_MODULE}.get_microbatch_iterator",
    f"{WORKER_MODULE}.megatron_forward_backward",
    f"{WORKER_MODULE}.setup_model_and_optimizer",
    "nemo_rl.models.megatron.train.forward_with_post_processing_fn",
    "nemo_rl.models.megatron.train.LossPostProcessor"
    "(loss_fn, cfg, num_microbatches, cp_normalize, sampling_params, draft_model, prepare_fn)",
)
_CURE = (
    "in a clone of NVIDIA-NeMo/RL: git checkout --recurse-submodules 7ea279a, uv add PATH/TO/vlkernels, and then "
    "uv run --extra mcore vlkernels doctor --host nemo-rl"
)
STACK = (
    TRANSFORMERS,
    Package(MEGATRON, "megatron.core", cure=_CURE),
    Package(BRIDGE, "megatron.bridge", cure=_CURE),
    TRANSFORMER_ENGINE,
    Package(NEMO_RL, "nemo_rl.models", cure=_CURE),
    Hooks(NEMO_RL, (*DRIVER_HOOKS, *WORKER_HOOKS), _CURE),
)
