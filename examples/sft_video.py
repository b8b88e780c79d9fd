"""Supervised tuning on long videos under Transformers' Trainer, with context parallelism.

    torchrun --standalone --nproc-per-node 8 examples/sft_video.py --model MODEL --data chats.jsonl --cp_size 4 \
        --output_dir output --bf16

The data is any that `vlkernels.data.rows` reads, such as lines of {"messages": [...]} that end with the answer to
learn. A row may also have "tools" and "chat_template_kwargs".
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.utils.data import Sampler
from transformers import AutoModelForImageTextToText, AutoProcessor, HfArgumentParser, Trainer, TrainingArguments

import vlkernels as vlk
from vlkernels.data.rows import Example, RowOptions, RowReader, place_of, read_splits

Conversation = dict[str, Any]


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


def read_conversations(data: str | Path, reader: RowReader) -> list[Conversation]:
    rows = reader.undecoded(read_splits(data)["train"])
    reader.check(rows)
    conversations = []
    for index, row in enumerate(rows):
        try:
            conversations.append(conversation_of(reader.read(row)))
        except ValueError as error:
            raise ValueError(f"{place_of(row, index)}: {error}") from error
    return conversations


def conversation_of(example: Example) -> Conversation:
    """Joins a row's prompt and its answer, and refuses a row that has no answer."""
    if example.answer is None:
        raise ValueError("there is no answer to learn; end with an assistant's turn, or name it in --solution_column")
    if not (example.answer["content"] or example.answer.get("tool_calls")):
        raise ValueError("the answer is empty; give it content or tool_calls")
    if example.row.get("functions"):
        raise ValueError("the model would not see functions; rename it to tools, or remove it")
    prompt = [{"role": "user", "content": example.chat}] if isinstance(example.chat, str) else example.chat
    tools = example.row.get("tools") or None
    return {
        "messages": [*prompt, example.answer],
        "tools": json.loads(tools) if isinstance(tools, str) else tools,
        "chat_template_kwargs": example.row.get("chat_template_kwargs"),
    }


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
    parser = HfArgumentParser((TrainingArguments, RowOptions))
    parser.add_argument("--model", required=True, help="a hub name or a folder")
    parser.add_argument("--data", required=True, help="a data file, a folder or a hub name")
    parser.add_argument("--cp_size", type=int, default=1, help="ranks that share one conversation")
    parser.set_defaults(per_device_train_batch_size=1, gradient_checkpointing=True)
    args, row_options, options = parser.parse_args_into_dataclasses()

    reader = RowReader(row_options, AutoProcessor.from_pretrained(options.model))
    conversations = read_conversations(options.data, reader)
    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype="bfloat16" if args.bf16 else "float32")
    model = get_peft_model(model, LoraConfig(r=32, target_modules=r".*language_model.*_proj(_\w+)?"))
    trainer = video_trainer(model, reader.processor_to_save(), conversations, args, options.cp_size)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
