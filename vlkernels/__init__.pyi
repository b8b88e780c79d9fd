# The public names. Each is imported on first use, so that `vlkernels plan` does not wait for torch.
from .api import (
    chat_prompt,
    completion_logprobs,
    encode_prompt,
    patch,
    sample_group,
    trajectory_logprobs,
    unpatch,
    video_prompt,
)
from .distributed.attention import ring_attention
from .layout.mask import Mask
from .layout.partition import partition
from .ops.attention import attention
from .ops.pack_frames import pack_frames
from .rollout_check import check_rollout
from .video.loading import load_video

__all__ = [
    "Mask",
    "attention",
    "chat_prompt",
    "check_rollout",
    "completion_logprobs",
    "encode_prompt",
    "load_video",
    "pack_frames",
    "partition",
    "patch",
    "ring_attention",
    "sample_group",
    "trajectory_logprobs",
    "unpatch",
    "video_prompt",
]
__version__: str
