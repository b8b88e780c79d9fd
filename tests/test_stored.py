"""What a program pickled with the first release."""

import copyreg
import io
import pickle

import pytest
import torch

import vlkernels as vlk
from tests.support.models import completions, new_model, processor, prompt, video
from tests.support.rollouts import generated_video
from vlkernels.integrations.hf.replacement import PatchSettings, Replacement
from vlkernels.integrations.hf.routers import router_forward

FIRST_SETTINGS = {"peers": None, "vision_chunk": 64, "backend": "torch", "all_to_all": None, "offload": True}
FIRST_SETTINGS |= {"keep_logits": False, "tile_mlp": True, "active": True, "warned": set()}
# Every name of ours that its pickles hold: of a video, a prompt, a mask, a partition, samples and a patched model.
FIRST_NAMES = {
    "video.video": "Video",
    "qwen3_vl.frames": "Frames",
    "layout.mask": "Mask",
    "layout.partition": "Partition",
    "samples": "Samples",
    "integrations.hf.replacement": "Replacement Settings",
    "integrations.hf.forward": "base_model_forward causal_lm_forward",
    "integrations.hf.decoder": "attention_forward decoder_forward layer_forward",
    "integrations.hf.tower": "tower_forward",
    "integrations.hf.vision_block": "attention_forward block_forward patch_embed_forward",
}


def as_first_pickled(value):
    class Pickler(pickle.Pickler):
        def reducer_override(self, value):
            is_settings = isinstance(value, PatchSettings)
            return (copyreg.__newobj__, (PatchSettings,), FIRST_SETTINGS) if is_settings else NotImplemented

    Pickler(file := io.BytesIO(), protocol=2).dump(value)
    renamed = file.getvalue().replace(b"\nPatchSettings\n", b"\nSettings\n")
    return pickle.loads(renamed.replace(b"vlkernels.packing.frames\n", b"vlkernels.qwen3_vl.frames\n"))


@pytest.mark.parametrize("module", FIRST_NAMES)
def test_its_names_are_found(module):
    for name in FIRST_NAMES[module].split():
        assert callable(pickle.loads(f"cvlkernels.{module}\n{name}\n.".encode()))


def test_a_prompt_keeps_its_pixels():
    asked = vlk.video_prompt(processor(), "What?", generated_video(2))
    del asked["pixel_values_videos"].metadata
    pixels = as_first_pickled(asked)["pixel_values_videos"]
    assert torch.equal(pixels.to(torch.float32), asked["pixel_values_videos"].to(torch.float32))


def test_a_patched_model_keeps_its_options_and_its_balance_loss():
    model, batch = vlk.patch(new_model(moe=True)), ([prompt(video(2))], [completions(3, 4)])
    expected = vlk.completion_logprobs(model, *batch, return_aux_loss=True)
    for module in model.modules():
        if isinstance(module.forward, Replacement) and module.forward.function is router_forward:
            module.forward.remove()  # it had none of these
    model = as_first_pickled(model)
    assert (model._vlkernels.vision_chunk, model._vlkernels.backend, model._vlkernels.offload) == (64, "torch", True)
    for _ in range(2):
        torch.testing.assert_close(vlk.completion_logprobs(model, *batch, return_aux_loss=True), expected)
