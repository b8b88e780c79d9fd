"""Supervised tuning on long videos under Transformers' Trainer, with context parallelism.

    torchrun --standalone --nproc-per-node 8 examples/sft_video.py --model MODEL --data chats.jsonl --cp_size 4 \
        --output_dir output --bf16

Each line of the data is {"messages": [...]}, as `chat_prompt` takes them, and ends with the answer to learn. It may
also have "tools" and "chat_template_kwargs".
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from mimetypes import guess_type
from operator import eq
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.utils.data import Sampler
from transformers import AutoModelForImageTextToText, AutoProcessor, HfArgumentParser, Trainer, TrainingArguments

import vlkernels as vlk

Conversation = dict[str, Any]
OTHER_FORMATS_KEYS = ("videos", "images", "system", "functions")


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


def read_conversations(path: Path) -> list[Conversation]:
    conversations = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), start=1):
        try:
            conversations += [checked(json.loads(line))] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {number} is not one whole JSON object: {error.msg}") from error
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from error
    if not conversations:
        raise ValueError(f"{path} holds no conversation")
    return conversations


def checked(conversation: Any) -> Conversation:
    """Refuses a line that has no answer, or has a part of its prompt where it would not be read."""
    messages = conversation.get("messages") if isinstance(conversation, dict) else None
    if not isinstance(messages, list) or len(messages) < 2 or not all(isinstance(one, dict) for one in messages):
        raise ValueError('a line must be {"messages": [...]}, with a question and an answer')
    if messages[-1].get("role") != "assistant":
        raise ValueError(f"a conversation must end with the role assistant, not {messages[-1].get('role')}")
    if not (messages[-1].get("content") or messages[-1].get("tool_calls")):
        raise ValueError("the answer is empty; give it content or tool_calls")
    for place, role in enumerate(message.get("role") for message in messages):
        if role not in ("user", "assistant", "tool") and (place, role) != (0, "system"):  # templates skip such a turn
            raise ValueError(f"turn {place + 1} has the role {role!r}; use user, assistant, tool, or system at first")
    for key, value in conversation.items():
        names = [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]
        media = [name for name in names if (guess_type(name)[0] or "").startswith(("video/", "image/"))]
        if (value and key in OTHER_FORMATS_KEYS) or any(json.dumps(name) not in json.dumps(messages) for name in media):
            raise ValueError(f"the model would not see {key}; move it into messages or tools, or remove it")
    tools = conversation.get("tools") or None
    return conversation | {"tools": json.loads(tools) if isinstance(tools, str) else tools}


def answer_ids(prompt_of: Callable[..., Any], messages: list[dict[str, Any]]) -> list[int]:
    """The tokens that the last turn adds to the generation prompt, found without reading a video again."""
    history = [one if isinstance(one.get("content"), str) else one | {"content": "..."} for one in messages[:-1]]
    closed, opened, whole = (
        prompt_of(chat, add_generation_prompt=opens)["input_ids"][0].tolist()
        for chat, opens in ((history, False), (history, True), ([*history, messages[-1]], False))
    )
    # A thinking model's generation prompt can differ at its end from how a finished turn begins.
    shared = len(list(takewhile(bool, map(eq, opened, whole))))
    if shared < len(closed):
        raise ValueError(
            "the chat template rewrites earlier turns once the answer follows; end with one assistant turn"
        )
    return whole[shared:]


def labelled(processor: Any, conversations: list[Conversation]) -> dict[str, Any]:
    """One conversation, with labels on its last turn."""
    (conversation,) = conversations
    options = {key: conversation.get(key) for key in ("tools", "chat_template_kwargs")}
    prompt_of = partial(vlk.chat_prompt, processor, keep_size=True, **options)
    batch = dict(prompt_of(conversation["messages"], add_generation_prompt=False))
    ids, answer = batch["input_ids"], answer_ids(prompt_of, conversation["messages"])
    start = ids.shape[1] - len(answer)
    if ids[0, start:].tolist() != answer:
        raise ValueError("the chat template writes the answer otherwise after parts; give earlier text as a string")
    return batch | {"labels": ids.masked_fill(torch.arange(ids.shape[1]) < start, -100)}


def video_trainer(model: Any, processor: Any, conversations: list[Conversation], args: Any, cp_size: int) -> Trainer:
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

    conversations = read_conversations(options.data)
    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype="bfloat16" if args.bf16 else "float32")
    model = get_peft_model(model, LoraConfig(r=32, target_modules=r".*language_model.*_proj(_\w+)?"))
    trainer = video_trainer(model, AutoProcessor.from_pretrained(options.model), conversations, args, options.cp_size)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
