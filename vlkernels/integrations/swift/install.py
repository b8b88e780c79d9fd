"""Checking ms-swift and mcore-bridge, and then putting our classes in the place of theirs."""

import importlib
from functools import cache, wraps
from typing import Any

from vlkernels.frameworks import environment
from vlkernels.frameworks.requirements import ENGINE_PACKAGES, MCORE_BRIDGE, MEGATRON, SWIFT, require_stack
from vlkernels.integrations.rewards import answer_reward

_GRPO = "swift.megatron.trainers.grpo_trainer"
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


@cache
def install() -> None:
    """Wait for the command's template. Only then are its arguments and its model known, and nothing is built yet."""
    environment.vision_chunk(), environment.pack_samples(), environment.encoded_frames()  # refused now if bad
    arguments, stock, reward, rewards = SWIFT.require(
        "swift.arguments.BaseArguments",
        "swift.arguments.BaseArguments.get_template",
        "swift.rewards.ORM",
        "swift.rewards.orms",
    )

    @wraps(stock)
    def get_template(args: Any, *rest: Any, **options: Any) -> Any:
        template = stock(args, *rest, **options)
        start(args, template)
        return template

    arguments.get_template = get_template
    rewards["vlkernels_answer"] = type("AnswerReward", (reward,), {"__call__": staticmethod(answer_reward)})


def start(args: Any, template: Any) -> None:
    """Switch on what serves this command, or say why nothing does."""
    kinds = {kind.__name__ for kind in type(args).__mro__}  # by name, since importing Megatron's changes much
    if "RolloutArguments" in kinds:
        require_stack("swift-rollout", optional=ENGINE_PACKAGES)
        SWIFT.check(*_VIDEO_HOOKS)
        from vlkernels.integrations.swift.template import install_videos

        install_videos(template)
    elif "MegatronSftArguments" not in kinds:
        _stay_stock("the plugin serves only Megatron's trainers; launch with `megatron rlhf --rlhf_type grpo`")
    elif getattr(args, "use_ray", False):
        _stay_stock("--use_ray runs a trainer that the plugin does not serve; launch `megatron rlhf` without it")
    else:
        _start_megatron(args, template)


def _start_megatron(args: Any, template: Any) -> None:
    is_grpo = getattr(args, "rlhf_type", None) == "grpo"
    MEGATRON.require("megatron.core.parallel_state.get_tensor_and_context_parallel_group")
    require_stack("swift", optional=() if is_grpo and args.use_vllm else ENGINE_PACKAGES)
    from vlkernels.backends.megatron.mcore_bridge import extend_loaders, reasons_to_stay_stock, registered_models
    from vlkernels.integrations.swift import advice

    models = registered_models()
    SWIFT.require(*_SWIFT_HOOKS, *_VIDEO_HOOKS)
    reasons = reasons_to_stay_stock(template.config, advice.settings_of(args))
    if reasons := reasons or (advice.reasons_not_to_pack(args, template.config) if is_grpo else []):
        _stay_stock(" and ".join(reasons))
        return
    for host in (MEGATRON, MCORE_BRIDGE, SWIFT):
        host.warn_if_untested()

    from vlkernels.integrations.swift.template import install_videos
    from vlkernels.integrations.swift.trainer import PackedGRPOTrainer

    # Nothing below can fail, so a refused plugin has changed nothing.
    install_videos(template)
    extend_loaders(models)
    if is_grpo:
        template.vlk_window_times = True
        vars(importlib.import_module("swift.megatron.trainers"))["MegatronGRPOTrainer"] = PackedGRPOTrainer
    else:
        _say("prompts are not shared, because only GRPO has groups; this trainer gets the attention, tower and videos")


def _stay_stock(reason: str) -> None:
    _say(f"prompts are not shared, because {reason}. ms-swift runs as it would without the plugin")


@cache
def _say(message: str) -> None:
    from swift.utils import get_logger

    get_logger().warning(f"vlkernels: {message}")
