"""A run of our trainer with its own sampling, and the stock trainer's on the same completions."""

import os
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import peft
import torch
import torch.distributed as dist
import transformers
import trl
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

import vlkernels as vlk
from instruments.hosts.text_models import small_text_model
from instruments.hosts.trl_run import QUIET, StockWithVideo, save_clip, save_model
from tests.integrations.trainers.comparing import differences
from vlkernels.backends.transformers.demo_models import stock_prompt
from vlkernels.backends.transformers.parts import find_lm, parts_of
from vlkernels.integrations.trl import GRPOTrainer
from vlkernels.models.small import small_processor
from vlkernels.packing.tokens import FEATURE, TEXT

LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")
# Plain SGD with large steps, so that a second iteration is clipped and differs from the reference.
ARGUMENTS = QUIET | {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "logging_steps": 1, "max_steps": 1}
ARGUMENTS |= {"num_generations": 4, "max_completion_length": 6, "top_k": 60, "temperature": 0.8}
ARGUMENTS |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "shuffle_dataset": False}
_SMALL = {"num_hidden_layers": 3}


def save_files(folder):
    """Models that often stop early, and eight rows: seven with videos of several sizes, and one of text."""
    files = {
        "dense": save_model(folder / "dense", **_SMALL),
        "moe": save_model(folder / "moe", experts=4, **_SMALL),
        "recurrent": save_model(folder / "recurrent", recurrent=True),
        "text": save_model(folder / "text", small_text_model(vocab_size=384)),
    }
    for name in files.values():
        transformers.GenerationConfig(eos_token_id=list(range(0, 256, 5))).save_pretrained(name)
    sizes = [(6, (64, 96)), (4, (64, 64)), (4, (64, 64)), (2, (96, 64))] * 2
    rows = [
        {"prompt": [{"role": "user", "content": f"{seed}: what happens?"}], "video": None}
        | ({} if seed == 3 else {"video": save_clip(folder / f"{seed}.mp4", *size, seed)})
        for seed, size in enumerate(sizes)
    ]
    return files | {"rows": rows}


def lora():
    """Not zero at the start, so that each adapter has a gradient and the policy is not the reference."""
    return peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)


@dataclass(eq=False)
class Run(transformers.TrainerCallback):
    """What a trainer sampled, found and logged."""

    completions: list = field(default_factory=list)  # by generation
    gradients: list = field(default_factory=list)  # by step
    logs: list = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)
    columns: dict = field(default_factory=dict)  # that the last reward got
    trainer: object = None
    is_fsdp2: bool = False

    def reward(self, completion_ids, **columns):
        self.columns = columns
        self.completions.append(completion_ids)
        torch.manual_seed(len(self.completions))  # TRL's shuffle comes next, and sampling has used the generator
        return [float(sum(ids) % 7) for ids in completion_ids]

    def on_pre_optimizer_step(self, *_, model, **__):
        found = {name: value.grad for name, value in model.named_parameters() if value.grad is not None}
        self.gradients.append(
            {name: one.full_tensor() if isinstance(one, DTensor) else one.clone() for name, one in found.items()}
        )

    def on_log(self, *_, logs, **__):
        ignored = ("time", "second", "flos", "vlkernels/", "tools/")
        self.logs.append({name: value for name, value in logs.items() if not any(word in name for word in ignored)})

    def build(self, kind, model, rows, arguments, **options):
        config = trl.GRPOConfig(tempfile.mkdtemp(dir=Path(model).parent), **ARGUMENTS | arguments)
        data = datasets.Dataset.from_list(rows) if isinstance(rows, list) else rows
        if arguments.get("eval_strategy"):
            options["eval_dataset"] = data.select(range(4, 6))
        self.trainer = kind(options.pop("instance", model), self.reward, config, data, callbacks=[self], **options)
        self.trainer.remove_callback(transformers.PrinterCallback)
        return self


def ours(files, model="dense", rows=None, with_lora=False, options=None, kind=GRPOTrainer, **arguments):
    options = (options or {}) | ({"peft_config": lora()} if with_lora else {})
    return Run().build(kind, files[model], rows or files["rows"], arguments, **options)


def stock_replaying(
    run, files, model="dense", rows=None, with_lora=False, options=None, extras=None, kind=StockWithVideo, **arguments
):
    rows, processor, replay = rows or files["rows"], small_processor(), iter(run.completions)
    prompts = {
        row["prompt"][0]["content"]: stock_prompt(processor, vlk.load_video(row["video"]), row["prompt"][0]["content"])
        for row in rows
        if row.get("video")
    }

    def rollout(chats, trainer):
        ids = [
            prompts[chat[0]["content"]]["input_ids"][0].tolist()
            if not isinstance(chat, str) and chat[0]["content"] in prompts
            else trainer._tokenize_prompts([chat])[0][0]
            for chat in chats
        ]
        return {"prompt_ids": ids, "completion_ids": next(replay), "logprobs": None} | (extras or {})

    adapters = {"peft_config": lora()} if with_lora else {}
    stock = Run().build(kind, files[model], rows, arguments, rollout_func=rollout, **adapters)
    stock.trainer.prompts = list(prompts.values())
    if (options or {}).get("freeze_tower"):
        tower_of(stock.trainer.model).requires_grad_(False)
    return stock


def tower_of(model):
    return parts_of(find_lm(model)).tower


def errors_between(run, stock):
    """Of each gradient of each step, and of each logged value. A gradient that TRL leaves out is zero."""
    assert len(run.gradients) == len(stock.gradients) > 0
    errors = {}
    for step, (got, wanted) in enumerate(zip(run.gradients, stock.gradients, strict=True)):
        got, wanted = ({name: 0 * value for name, value in b.items()} | a for a, b in ((got, wanted), (wanted, got)))
        errors |= {f"step {step}, {name}": error for name, error in differences(got, wanted).items()}
    for line, (got, wanted) in enumerate(zip(run.logs, stock.logs, strict=True)):
        assert got.keys() == wanted.keys()
        errors |= {f"log {line}, {name}": abs(got[name] - one) / max(1, abs(one)) for name, one in wanted.items()}
    return errors


def compared(files, stock_kind=StockWithVideo, **case):
    """The stock run is never under FSDP, where it hangs if only some ranks have a video. Nor is it recorded."""
    (run := ours(files, **case)).trainer.train()
    run.is_fsdp2 = run.trainer.accelerator.is_fsdp2
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    with _disable_current_modes():
        (stock := stock_replaying(run, files, **case | {"fsdp": None, "kind": stock_kind})).trainer.train()
    return errors_between(run, stock), run


def count_work(run):
    """Count the tower's patches, and the videos' tokens in the decoder's passes with gradients."""

    def tokens(_, __, inputs):
        if torch.is_grad_enabled():
            run.counts["video tokens"] += int((inputs["vlk_job"].request.pack.tokens[:, FEATURE] != TEXT).sum())

    def patches(_, inputs):
        run.counts["patches"] += inputs[0].shape[:-1].numel()

    find_lm(run.trainer.model).model.register_forward_pre_hook(tokens, with_kwargs=True)
    for model in filter(None, (run.trainer.model, run.trainer.ref_model)):
        tower_of(model).blocks[0].mlp.linear_fc1.register_forward_pre_hook(patches)


def totals(run):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, run.counts)
    return sum(everyone, Counter())
