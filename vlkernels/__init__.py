"""Kernels and drop-in modules for long-video reinforcement learning with Qwen3-VL."""

from vlkernels.layout.mask import Mask
from vlkernels.layout.partition import partition
from vlkernels.models import completion_logprobs, patch, sample_group, unpatch, video_prompt
from vlkernels.ops.attention import attention
from vlkernels.ops.pack_frames import pack_frames
from vlkernels.parallel.attention import ring_attention
from vlkernels.rollout_check import check_rollout
from vlkernels.video.loading import load_video

__all__ = [
    "Mask",
    "attention",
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
