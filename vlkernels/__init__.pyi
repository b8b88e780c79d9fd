# The public names. Each is imported on first use, so that `vlkernels plan` does not wait for torch.
from .api import (
    append_turn,
    chat_prompt,
    completion_logprobs,
    encode_prompt,
    patch,
    sample_group,
    sample_groups,
    shared_prompts,
    trajectory_logprobs,
    unpatch,
    video_prompt,
)
from .data.video.loading import load_video
from .data.video.video import Video
from .distributed.attention import ring_attention
from .generation.rollout_check import RolloutReport, check_rollout
from .layout.mask import Mask
from .layout.partition import Partition, partition
from .ops.attention import attention
from .ops.pack_frames import pack_frames

__all__ = [
    "Mask",
    "Partition",
    "RolloutReport",
    "Video",
    "append_turn",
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
    "sample_groups",
    "shared_prompts",
    "trajectory_logprobs",
    "unpatch",
    "video_prompt",
]
__version__: str
