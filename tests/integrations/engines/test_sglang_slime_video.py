"""The videos that the adapter for slime sends, through SGLang's own reading of a request."""

import asyncio
from io import BytesIO

import pytest
import torch
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.multimodal.media_io import load_video
from sglang.srt.multimodal.processors import qwen_vl
from sglang.srt.utils import video_decoder

from tests.integrations.trainers.sglang_server import decoded
from vlkernels.integrations.slime.videos import SentVideos
from vlkernels.models.small import small_processor


@pytest.fixture
def decoder(monkeypatch):
    """PyAV in the place of TorchCodec, which needs the system's FFmpeg."""

    def init(self, source, **_):
        self.frames, self.rate = decoded(BytesIO(source))

    kind = video_decoder.VideoDecoderWrapper
    monkeypatch.setattr(kind, "__init__", init)
    monkeypatch.setattr(kind, "__len__", lambda self: len(self.frames))
    monkeypatch.setattr(kind, "avg_fps", property(lambda self: self.rate))
    monkeypatch.setattr(kind, "get_frames_as_tensor", lambda self, numbers: self.frames[numbers])


@pytest.mark.parametrize(("count", "size"), [(1, (64, 96)), (6, (352, 480)), (3, (640, 1152))])
def test_sglang_samples_and_resizes_a_sent_video_into_the_trainers_frames(decoder, count, size):
    coarse = 255 * torch.rand((count, 3, 3, 4), generator=torch.Generator().manual_seed(0))
    sent = SentVideos([torch.nn.functional.interpolate(coarse, size, mode="bilinear")])
    request = GenerateReqInput(text="What happens?", video_data=sent.files, sampling_params={})
    request.normalize_batch_and_arguments()
    frames, metadata = asyncio.run(qwen_vl.preprocess_video(load_video(request.video_data[0])))

    assert torch.equal(frames, sent[0])
    (ours,) = sent.processor_inputs(small_processor())["videos_kwargs"]["video_metadata"]
    assert (metadata["fps"], metadata["frames_indices"].tolist()) == (ours["fps"], ours["frames_indices"])
    original = torch.nn.functional.interpolate(coarse, frames.shape[2:], mode="bilinear")
    assert (frames[:count] - original).abs().mean() < 1.5  # of 255
