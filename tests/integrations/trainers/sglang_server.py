"""SGLang's `/generate` on loopback. It makes a prompt of a request by SGLang's rules, and answers with fixed tokens."""

import json
from base64 import b64decode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO
from threading import Thread

import av
import numpy as np
import torch
import transformers
from PIL import Image
from torchvision.transforms.functional import resize
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

FPS = 2


def file_of(uri):
    return BytesIO(b64decode(uri.partition(",")[2]))


def decoded(file):
    """The frames, as uint8 [frames, height, width, 3], and their rate."""
    with av.open(file) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        return torch.from_numpy(frames), float(container.streams.video[0].average_rate)


def _sampled(uri):
    frames, rate = decoded(file_of(uri))
    count = int(min(max(len(frames) / rate * FPS, 4), 768, len(frames))) // 2 * 2
    numbers = np.linspace(0, len(frames) - 1, count, dtype=np.int64)
    size = smart_resize(*frames.shape[1:3], 28, 128 * 28**2, min(768, 230_400 / count) * 28**2)
    metadata = {"fps": rate, "total_num_frames": len(frames), "frames_indices": numbers}
    return resize(frames[numbers].permute(0, 3, 1, 2), size), metadata


def _prompt(processor, request):
    assert ("text" in request) != ("input_ids" in request)
    media = {"images": [Image.open(file_of(uri)) for uri in request.get("image_data", ())] or None}
    if "video_data" in request:
        media["videos"], metadata = map(list, zip(*map(_sampled, request["video_data"]), strict=True))
        if isinstance(processor, transformers.Qwen3VLProcessor):
            media |= {"video_metadata": metadata, "do_sample_frames": False}
    prompt = processor(text=[request["text"]], return_tensors="pt", return_mm_token_type_ids=False, **media)
    return {name: value for name, value in prompt.items() if name != "attention_mask"}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        seed = request["sampling_params"]["sampling_seed"]
        prompt = _prompt(self.server.processor, request)
        self.server.requests[seed], self.server.prompts[seed] = request, prompt
        tokens = [(-6.0, 7 * seed + place, None) for place in range(2 + seed % 5)]
        about = {"prompt_tokens": prompt["input_ids"].numel(), "finish_reason": {"type": "stop"}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"text": "", "meta_info": about | {"output_token_logprobs": tokens}}).encode())

    def log_message(self, *_):
        pass


class _Server(HTTPServer):
    request_queue_size = 64


@contextmanager
def serving(model):
    """A server that keeps its `requests`, and the `prompts` that it made of them, by their sampling seeds."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.processor, server.requests, server.prompts = transformers.AutoProcessor.from_pretrained(model), {}, {}
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
