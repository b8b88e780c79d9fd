"""Checking ms-swift and mcore-bridge, and then putting our classes in the place of theirs.

ms-swift has registries for rewards and for the trainers of `swift rlhf`, which this uses. It has no hook for its
Megatron trainers, or for the moment when a command's arguments and model are known.
"""

import importlib
from functools import cache
from typing import TYPE_CHECKING

from vlkernels.frameworks import environment
from vlkernels.frameworks.hooks import SWIFT_RLHF_HOOKS, SWIFT_TRAINER_HOOKS, SWIFT_VIDEO_HOOKS
from vlkernels.frameworks.requirements import ENGINE_PACKAGES, MCORE_BRIDGE, MEGATRON, SWIFT, require_packages
from vlkernels.frameworks.wrapping import Function, around
from vlkernels.integrations.rewards import answer_reward

if TYPE_CHECKING:
    from swift.arguments import BaseArguments
    from swift.template import Template

_RLHF_TRAINER = "vlkernels.integrations.swift.rlhf.trainer.PackedGRPOTrainer"


@cache
def install() -> None:
    """Wait for the command's template. Only then are its arguments and its model known, and nothing is built yet."""
    environment.validate()
    arguments, _, reward, rewards = SWIFT.require(
        "swift.arguments.BaseArguments",
        "swift.arguments.BaseArguments.get_template",
        "swift.rewards.ORM",
        "swift.rewards.orms",
    )

    @around(arguments, "get_template")
    def get_template(stock: Function, args: "BaseArguments", /, *rest: object, **options: object) -> "Template":
        template = stock(args, *rest, **options)
        start(args, template)
        return template

    rewards["vlkernels_answer"] = type("AnswerReward", (reward,), {"__call__": staticmethod(answer_reward)})


def start(args: "BaseArguments", template: "Template") -> None:
    """Switch on what applies to this command, or say why nothing does."""
    kinds = {kind.__name__ for kind in type(args).__mro__}  # by name, since importing Megatron's changes much
    if "RolloutArguments" in kinds:
        require_packages("swift-rollout", optional=ENGINE_PACKAGES)
        SWIFT.check(*SWIFT_VIDEO_HOOKS)
        from vlkernels.integrations.swift.template import install_videos

        install_videos(template)
    elif "RLHFArguments" in kinds and args.rlhf_type == "grpo":
        _start_rlhf(args, template)
    elif "MegatronSftArguments" not in kinds:
        _stay_stock("only GRPO has groups; launch `swift rlhf` or `megatron rlhf` with --rlhf_type grpo")
    elif getattr(args, "use_ray", False):
        _stay_stock("--use_ray runs a trainer that the plugin does not support; launch `megatron rlhf` without it")
    else:
        _start_megatron(args, template)


def _start_rlhf(args: "BaseArguments", template: "Template") -> None:
    require_packages("swift-rlhf", optional=() if args.use_vllm else ENGINE_PACKAGES)
    *_, trainers = SWIFT.check(*SWIFT_VIDEO_HOOKS, *SWIFT_RLHF_HOOKS)
    from vlkernels.integrations.swift.rlhf.refusals import check_flags

    check_flags(args)
    if trainers["grpo"] not in ("swift.rlhf_trainers.GRPOTrainer", _RLHF_TRAINER):
        raise ValueError(f"vlkernels would replace another plugin's trainer, {trainers['grpo']}; load only one of them")
    from vlkernels.integrations.swift.template import install_videos

    install_videos(template)
    template.vlk_window_times = args.use_vllm
    trainers["grpo"] = _RLHF_TRAINER


def _start_megatron(args: "BaseArguments", template: "Template") -> None:
    is_grpo = getattr(args, "rlhf_type", None) == "grpo"
    MEGATRON.require("megatron.core.parallel_state.get_tensor_and_context_parallel_group")
    require_packages("swift", optional=() if is_grpo and args.use_vllm else ENGINE_PACKAGES)
    from vlkernels.backends.megatron.mcore_bridge import extend_loaders, reasons_to_stay_stock, registered_models
    from vlkernels.integrations.swift import advice

    models = registered_models()
    SWIFT.require(*SWIFT_TRAINER_HOOKS, *SWIFT_VIDEO_HOOKS)
    reasons = reasons_to_stay_stock(template.config, advice.settings_of(args))
    if is_grpo and not reasons:
        reasons = advice.reasons_not_to_pack(args, template.config)
    if reasons:
        _stay_stock(" and ".join(reasons))
        return
    for framework in (MEGATRON, MCORE_BRIDGE, SWIFT):
        framework.warn_if_untested()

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
