"""Checking ms-swift and mcore-bridge, and then putting our classes in the place of theirs."""

import importlib
import sys

from wrapt import register_post_import_hook

from vlkernels import environment
from vlkernels.integrations.rewards import answer_reward
from vlkernels.integrations.stacks import ENGINE_PACKAGES, MCORE_BRIDGE, MEGATRON, SWIFT, require_stack

_GRPO = "swift.megatron.trainers.grpo_trainer"
_TEMPLATE = "vlkernels.integrations.swift.template"  # it imports the host, so it waits for the checks
_TRAINER_METHODS = (
    "_aggregated_metrics",
    "_collate_teacher_opsd_batch",
    "_generate_and_score_completions",
    "_generate_completions",
    "_maybe_compute_logps",
    "_replace_data_iterator",
    "_rollout",
    "_rollout_requests",
    "_template_context",
    "forward_step",
    "loss_func",
    "null_ref_context",
    "samples2requests",
)
_SWIFT_HOOKS = (
    *(f"{_GRPO}.MegatronGRPOTrainer.{name}" for name in _TRAINER_METHODS),
    f"{_GRPO}.collate_to_grpo_micro_batch",
    f"{_GRPO}.encode_sample",
    "swift.megatron.utils.forward_step_helper",
    "swift.rl_core.data.GRPOBatch",
    "swift.rlhf_trainers.utils.build_rollout_logps",
)
_VIDEO_HOOKS = (
    "swift.template.templates.qwen.Qwen3VLTemplate.replace_tag",
    "swift.template.load_file",
    "swift.infer_engine.infer_engine.InferEngine._batch_encode",
)


def install() -> None:
    """Loader workers call it again, to no effect."""
    environment.vision_chunk(), environment.pack_samples(), environment.encoded_frames()  # refused now if bad
    if "swift" in sys.modules and "swift.megatron" not in sys.modules:  # as in `swift rollout`, which has no trainer
        require_stack("swift-rollout", optional=ENGINE_PACKAGES)
        SWIFT.require(*_VIDEO_HOOKS)
        SWIFT.warn_if_untested()
        importlib.import_module(_TEMPLATE).install()
        register_post_import_hook(lambda _: install(), "swift.megatron.trainers")
        return

    MEGATRON.require("megatron.core.parallel_state.get_tensor_and_context_parallel_group")
    require_stack("swift", optional=ENGINE_PACKAGES)
    from vlkernels.integrations.megatron.mcore_bridge import extend_loaders, registered_models

    models = registered_models()
    SWIFT.require(*_SWIFT_HOOKS, *_VIDEO_HOOKS)
    for host in (MEGATRON, MCORE_BRIDGE, SWIFT):
        host.warn_if_untested()

    from swift.rewards import ORM, orms

    from vlkernels.integrations.swift.trainer import PackedGRPOTrainer

    # Nothing below can fail, so a refused plugin has changed nothing.
    importlib.import_module(_TEMPLATE).install()
    orms["vlkernels_answer"] = type("AnswerReward", (ORM,), {"__call__": staticmethod(answer_reward)})
    extend_loaders(models)
    vars(importlib.import_module("swift.megatron.trainers"))["MegatronGRPOTrainer"] = PackedGRPOTrainer
