# ruff: noqa: ANN001, ANN003, ANN201
import torch
from datasets import load_dataset
from peft import LoraConfig
from trl import GRPOConfig

from vlkernels.integrations.trl import GRPOTrainer

clips = load_dataset("videofolder", data_dir="clips", split="train")  # clips/<label>/*.mp4
labels = clips.features["label"].names
clips = clips.add_column("prompt", [f"Answer with one of these: {', '.join(labels)}."] * len(clips))


def reward(completions, label, **_):
    return [float(text.lower().startswith(labels[n].lower())) for text, n in zip(completions, label, strict=True)]


sizes = {"num_generations": 16, "per_device_train_batch_size": 16, "max_completion_length": 16}
device = {"use_cpu": not torch.cuda.is_available(), "model_init_kwargs": {"dtype": "bfloat16"}}
args = GRPOConfig("output", learning_rate=1e-5, **sizes, **device)
options = {"peft_config": LoraConfig(target_modules=["q_proj", "v_proj"]), "frames": 180, "max_pixels": 501_760}
GRPOTrainer("Qwen/Qwen3-VL-2B-Instruct", reward, args, clips, **options).train()
