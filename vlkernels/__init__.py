"""Kernels and drop-in modules for long-video reinforcement learning with Qwen3-VL."""

import sys
from importlib import import_module
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

# The command imports each name on first use, so that `vlkernels plan` does not wait for torch.
_MODULES = {
    "layout.mask": ("Mask",),
    "layout.partition": ("partition",),
    "api": ("chat_prompt", "completion_logprobs", "patch", "sample_group", "unpatch", "video_prompt"),
    "ops.attention": ("attention",),
    "ops.pack_frames": ("pack_frames",),
    "distributed.attention": ("ring_attention",),
    "rollout_check": ("check_rollout",),
    "video.loading": ("load_video",),
}

_program = "".join(sys.argv[:1])  # "-m" while Python looks for the module, whose name comes before the arguments
_IS_COMMAND = PurePath(sys.orig_argv[-len(sys.argv)] if _program == "-m" else _program).stem == __name__

# Any other program gets them now: it may load a saved graph, which needs our ops registered.
if TYPE_CHECKING or not _IS_COMMAND:
    from vlkernels.api import chat_prompt, completion_logprobs, patch, sample_group, unpatch, video_prompt
    from vlkernels.distributed.attention import ring_attention
    from vlkernels.layout.mask import Mask
    from vlkernels.layout.partition import partition
    from vlkernels.ops.attention import attention
    from vlkernels.ops.pack_frames import pack_frames
    from vlkernels.rollout_check import check_rollout
    from vlkernels.video.loading import load_video
else:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(f"{__name__}.{module}"), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Mask",
    "attention",
    "chat_prompt",
    "check_rollout",
    "completion_logprobs",
    "load_video",
    "pack_frames",
    "partition",
    "patch",
    "ring_attention",
    "sample_group",
    "unpatch",
    "video_prompt",
]
__version__ = "0.1.0"
