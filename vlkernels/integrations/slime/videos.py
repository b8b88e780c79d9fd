"""A sample's videos, in a form from which SGLang and slime's processor make the same prompt.

slime's dataset holds frames that were sampled at 2 a second, without their files. SGLang's server takes only a file,
which it samples and resizes by rules of its own. So the frames go into a file that those rules leave as it is.
"""

from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO
from typing import TYPE_CHECKING

import av
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from vlkernels.models.sizes import rounded_size

if TYPE_CHECKING:
    from transformers import ProcessorMixin

# SGLang's defaults, in `qwen_vl_media_processing.py`. The areas are in squares of `_SIDE` pixels.
_FPS, _MAX_FRAMES, _SIDE = 2, 768, 28
_MIN_FRAME_AREA, _MAX_FRAME_AREA, _MAX_VIDEO_AREA = 128, 768, 115_200
_ENCODING = {"crf": "12", "preset": "veryfast"}  # without loss, a long video's request would take over 100 MB


class SentVideos(list[Tensor]):
    """Each video as SGLang will decode it, uint8 [frames, 3, height, width]. `files` is the request's `video_data`."""

    def __init__(self, videos: Sequence[Tensor]) -> None:
        files = [_encode(video) for video in videos]
        super().__init__(map(_decode, files))
        self.files = [f"data:video/mp4;base64,{b64encode(file).decode()}" for file in files]

    def processor_inputs(self, processor: "ProcessorMixin") -> dict[str, object]:
        """Return the keywords that SGLang gives its processor. It tells the rate only to one that writes timestamps."""
        if "second_per_grid_ts" in processor.model_input_names:
            return {"videos": self}
        counts = [len(video) for video in self]
        metadata = [{"fps": _FPS, "total_num_frames": count, "frames_indices": list(range(count))} for count in counts]
        return {"videos": self, "videos_kwargs": {"video_metadata": metadata, "do_sample_frames": False}}


def _encode(video: Tensor) -> bytes:
    """Write H.264 in RGB, which leaves a decoder no colours to convert. The frames' values are from 0 to 255."""
    if not torch.is_tensor(video) or video.ndim != 4 or video.shape[1] != 3 or not 0 < len(video) <= _MAX_FRAMES:
        got = list(video.shape) if torch.is_tensor(video) else type(video).__name__
        raise ValueError(
            f"a sample's video must be a tensor [1 to {_MAX_FRAMES} frames, 3, height, width], got {got}; "
            "let slime's dataset load it, with --multimodal-keys"
        )
    frames = [*video, *[video[-1]] * (len(video) % 2)]  # SGLang samples an even number
    most = min(_MAX_FRAME_AREA, _MAX_VIDEO_AREA * 2 // len(frames))
    size = rounded_size((video.shape[2], video.shape[3]), _SIDE, _MIN_FRAME_AREA * _SIDE**2, most * _SIDE**2)
    with av.open(file := BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264rgb", rate=_FPS, options=_ENCODING)
        stream.height, stream.width, stream.pix_fmt = *size, "rgb24"
        for frame in frames:
            resized = interpolate(frame[None].float(), size, mode="bilinear", antialias=True)[0]
            pixels = resized.round().clamp(0, 255).byte().permute(1, 2, 0).contiguous()
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.numpy(), format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def _decode(file: bytes) -> Tensor:
    with av.open(BytesIO(file), "r") as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    return torch.from_numpy(frames).permute(0, 3, 1, 2).contiguous()
