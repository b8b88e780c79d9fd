"""Loading a model for the demo, and turning a video and a question into its prompt."""

from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

from vlkernels.families import FAMILIES
from vlkernels.integrations.hf.prompts import chat_text
from vlkernels.integrations.hf.releases import enable_checkpointing
from vlkernels.video.video import Video


def load_pretrained(name: str, device: torch.device) -> tuple[Any, Any]:
    """The model and processor of a hub name or a folder: bf16 on a GPU, fp32 on a CPU."""
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or name.count("/") != 1):
        raise ValueError(f"{name} is neither a folder nor a hub name such as Qwen/Qwen3-VL-2B-Instruct")
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        if not any(family.tower and config.model_type in family.classes for family in FAMILIES):
            raise TypeError(f"{name} is a {config.model_type} model; pass a Qwen3-VL one")
        processor = transformers.AutoProcessor.from_pretrained(name)
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        return transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).to(device), processor
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(
            f"cannot load {name}: {reason} Pass a hub name, or a folder with a model and its processor."
        ) from error


def with_checkpointing(model: Any) -> Any:
    enable_checkpointing(model, {"use_reentrant": False})
    model.disable_input_require_grads()  # or the stock model would run backward through its frozen tower
    return model


def with_lora(model: Any, rank: int) -> Any:
    """Adapters on the decoder's linear layers. They start small but not zero, so that each has a gradient."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        targets = r".*language_model.*\.((self_attn|mlp)\.[a-z]+_proj|linear_attn\.(in_proj_[a-z]+|out_proj))"
        model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=rank, target_modules=targets))
        for name, parameter in model.named_parameters():
            if "lora_B" in name and not parameter.is_meta:
                parameter.data.copy_(torch.randn(parameter.shape) * 1e-3)
    return model


def stock_prompt(processor: Any, video: Video, question: str) -> Any:
    return processor(text=[chat_text(processor, question)], return_tensors="pt", **video.processor_inputs())
