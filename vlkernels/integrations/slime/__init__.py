"""The adapter for slime. Its flags name the functions here; importing this imports neither slime nor torch."""

from argparse import Namespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from slime.utils.types import Sample

__all__ = ["generate", "init", "share_prompt"]


def init(args: Namespace) -> None:
    """Make this actor run each group as one pack. Name it in `--custom-megatron-init-path`."""
    from vlkernels.integrations.slime.install import install

    install(args)


def share_prompt(args: Namespace, sample: "Sample") -> None:
    """Set the sample's `tokens` and `multimodal_train_inputs`, from one processor call for its group.

    Call it in a generate function. The pixels go to Ray's object store, and the sample holds a reference. A sample that
    has either field is left alone.
    """
    from vlkernels.integrations.slime import prompts

    prompts.share(args, sample)


async def generate(args: Namespace, sample: "Sample", sampling_params: dict[str, object]) -> "Sample":
    """Call `share_prompt` and then slime's own `generate`. Name it in `--custom-generate-function-path`.

    slime's request to SGLang carries no video, so this adds the sample's. A group's is compressed once, as H.264 at
    the size that SGLang would choose, and the trainer gets the frames that SGLang decodes from that.
    """
    from vlkernels.integrations.slime import rollout

    return await rollout.generate(args, sample, sampling_params)
