"""Loading a model for the demo, and turning a video and a question into its prompt."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import BatchFeature, PreTrainedModel, ProcessorMixin

from vlkernels.backends.transformers.parts import parts_of
from vlkernels.data.chat_parts import chat_text
from vlkernels.data.video.video import Video
from vlkernels.frameworks.transformers_releases import enable_checkpointing
from vlkernels.models import EXAMPLE_HUB_NAME, architecture_of


def load_processor(name: str) -> ProcessorMixin:
    """Load the processor of a vision-language model, from a hub name or a folder."""
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or name.count("/") != 1):
        raise ValueError(f"{name} is neither a folder nor a hub name such as {EXAMPLE_HUB_NAME}")
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name)
        if not architecture_of(config).has_media:
            raise TypeError(f"{name} is a {config.model_type} model, which reads no video; pass one that does")
        return transformers.AutoProcessor.from_pretrained(name)


def load_model(name: str, device: torch.device) -> PreTrainedModel:
    """Load a model, in bf16 on a GPU, and in fp32 on a CPU."""
    with _loading(name):
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        return transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).to(device)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().splitlines()[0]
        fix = "" if isinstance(error, ImportError) else " Pass a hub name, or a folder with a model and its processor."
        raise ValueError(f"cannot load {name}: {reason}{fix}") from error


def with_checkpointing(model: PreTrainedModel) -> PreTrainedModel:
    enable_checkpointing(model, {"use_reentrant": False})
    model.disable_input_require_grads()  # or the stock model would run backward through its frozen tower
    return model


def with_lora(model: PreTrainedModel, rank: int) -> PreTrainedModel:
    """Put adapters on the decoder's linear layers. They start small but not zero, so that each has a gradient."""
    inside = {module for layer in parts_of(model).layers for module in layer.modules()}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        targets = [name for name, module in model.named_modules() if isinstance(module, nn.Linear) and module in inside]
        model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=rank, target_modules=targets))
        for name, parameter in model.named_parameters():
            if "lora_B" in name and not parameter.is_meta:
                parameter.data.copy_(torch.randn(parameter.shape) * 1e-3)
    return model


def stock_prompt(processor: ProcessorMixin, video: Video, question: str) -> BatchFeature:
    return processor(text=[chat_text(processor, question)], return_tensors="pt", **video.processor_inputs())
