"""Supervised tuning on long videos under Transformers' Trainer, with context parallelism.

    torchrun --standalone --nproc-per-node 8 examples/sft_video.py --model MODEL --data chats.jsonl --cp_size 4 \
        --output_dir output --bf16

Each line of the data is {"messages": [...]}, as `chat_prompt` takes them, and ends with the answer to learn.
"""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.utils.data import Sampler
from transformers import AutoModelForImageTextToText, AutoProcessor, HfArgumentParser, Trainer, TrainingArguments

import vlkernels as vlk


class RepeatingSampler(Sampler[int]):
    """Accelerate deals indexes to the ranks in turn, so `cp_size` neighbours get the same conversation."""

    def __init__(self, count: int, cp_size: int, seed: int) -> None:
        self.count, self.cp_size, self.seed, self.epoch = count, cp_size, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.count * self.cp_size

    def __iter__(self) -> Iterator[int]:
        order = torch.randperm(self.count, generator=torch.Generator().manual_seed(self.seed + self.epoch))
        return iter(order.repeat_interleave(self.cp_size).tolist())


def labelled(processor: Any, conversations: list[Any]) -> dict[str, Any]:
    """One conversation, with labels on its last turn."""
    (messages,) = conversations
    batch = dict(vlk.chat_prompt(processor, messages, add_generation_prompt=False, keep_size=True))
    ids, opening = batch["input_ids"], processor.tokenizer.encode("<|im_start|>assistant\n", add_special_tokens=False)
    if messages[-1]["role"] != "assistant":
        raise ValueError(f"a conversation must end with the assistant's answer, not the {messages[-1]['role']}'s turn")
    answer = (ids[0] == opening[0]).nonzero().max() + len(opening)
    return batch | {"labels": ids.masked_fill(torch.arange(ids.shape[1]) < answer, -100)}


def video_trainer(model: Any, processor: Any, conversations: list[Any], args: Any, cp_size: int) -> Trainer:
    """The loss needs no factor for context parallelism, since every conversation is counted equally often."""
    if args.per_device_train_batch_size != 1:
        raise ValueError("a batch is one conversation; raise gradient_accumulation_steps instead")
    args.remove_unused_columns = False
    vlk.patch(model, cp_group=dist.new_subgroups(cp_size)[0] if cp_size > 1 else None)
    trainer = Trainer(model, args, partial(labelled, processor), conversations, processing_class=processor)
    trainer._get_train_sampler = lambda *_: RepeatingSampler(len(conversations), cp_size, args.seed)
    return trainer


def main() -> None:
    parser = HfArgumentParser(TrainingArguments)
    parser.add_argument("--model", required=True, help="a hub name or a folder")
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--cp_size", type=int, default=1, help="ranks that share one conversation")
    parser.set_defaults(per_device_train_batch_size=1, gradient_checkpointing=True)
    args, options = parser.parse_args_into_dataclasses()

    lines = options.data.read_text(encoding="utf-8-sig").split("\n")
    conversations = [json.loads(line)["messages"] for line in lines if line.strip()]
    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype="bfloat16" if args.bf16 else "float32")
    model = get_peft_model(model, LoraConfig(r=32, target_modules=r".*language_model.*_proj(_\w+)?"))
    trainer = video_trainer(model, AutoProcessor.from_pretrained(options.model), conversations, args, options.cp_size)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
