"""The adapter for slime. Its flags name the functions here; importing this imports neither slime nor torch."""

from typing import Any

__all__ = ["generate", "init", "share_prompt"]


def init(args: Any) -> None:
    """For `--custom-megatron-init-path`. From now on this actor runs each group as one pack."""
    from vlkernels.integrations.slime.install import install

    install(args)


def share_prompt(args: Any, sample: Any) -> None:
    """In a generate function: set the sample's `tokens` and `multimodal_train_inputs`, from one processor call a group.

    The pixels go to Ray's object store, and the sample holds a reference. A sample that has either is left alone.
    """
    from vlkernels.integrations.slime import prompts

    prompts.share(args, sample)


async def generate(args: Any, sample: Any, sampling_params: dict[str, Any]) -> Any:
    """For `--custom-generate-function-path`: slime's own, after `share_prompt`."""
    from slime.rollout import sglang_rollout

    if (sample.multimodal_inputs or {}).get("videos"):
        raise ValueError(
            "slime's request to SGLang carries images but no video, so the policy would answer without seeing it; "
            "send the video from a generate function of your own, which calls share_prompt(args, sample) first"
        )
    share_prompt(args, sample)
    return await sglang_rollout.generate(args, sample, sampling_params)
