"""Checking ms-swift and mcore-bridge, and then putting our classes in the place of theirs."""

import importlib

from vlkernels import environment
from vlkernels.integrations.hf.patching import check_transformers
from vlkernels.integrations.hosts import Host
from vlkernels.integrations.megatron.versions import MEGATRON

SWIFT = Host("ms-swift", ("4.6",))
MCORE_BRIDGE = Host("mcore-bridge", ("1.6",))

_GRPO = "swift.megatron.trainers.grpo_trainer"
_TRAINER_METHODS = (
    "_aggregated_metrics",
    "_collate_teacher_opsd_batch",
    "_generate_and_score_completions",
    "_generate_completions",
    "_maybe_compute_logps",
    "_replace_data_iterator",
    "_template_context",
    "forward_step",
    "loss_func",
    "null_ref_context",
)
_SWIFT_HOOKS = (
    *(f"{_GRPO}.MegatronGRPOTrainer.{name}" for name in _TRAINER_METHODS),
    f"{_GRPO}.collate_to_grpo_micro_batch",
    f"{_GRPO}.encode_sample",
    "swift.megatron.utils.forward_step_helper",
    "swift.rl_core.data.GRPOBatch",
    "swift.rlhf_trainers.utils.build_rollout_logps",
)
_BRIDGE_HOOKS = (
    "mcore_bridge.model.MultimodalGPTModel",
    "mcore_bridge.model.mm_gpts.qwen3_vl.Qwen3VLLoader.get_transformer_layer_spec",
    "mcore_bridge.model.mm_gpts.qwen3_vl.Qwen3VLTransformerBlock._deepstack_process",
    "mcore_bridge.model.mm_gpts.qwen3_vl.Qwen3VLTransformerBlock._layer_forward",
    "mcore_bridge.model.register.MODEL_MAPPING",
)


def install() -> None:
    """Loader workers call it again, to no effect."""
    environment.vision_chunk(), environment.pack_samples()  # a bad value is refused now, and not an hour in
    check_transformers()
    MEGATRON.require("megatron.core.parallel_state.get_tensor_and_context_parallel_group")
    *_, models = MCORE_BRIDGE.require(*_BRIDGE_HOOKS)
    SWIFT.require(*_SWIFT_HOOKS)
    for host in (MEGATRON, MCORE_BRIDGE, SWIFT):
        host.warn_if_untested()

    from vlkernels.integrations.swift.model import Loader
    from vlkernels.integrations.swift.trainer import PackedGRPOTrainer

    # Nothing below can fail, so a refused plugin has changed nothing.
    models["qwen3_vl"].loader = Loader
    vars(importlib.import_module("swift.megatron.trainers"))["MegatronGRPOTrainer"] = PackedGRPOTrainer
