"""GRPO with FSDP2 and context parallelism, with LoRA or on every weight.

    torchrun --standalone --nproc-per-node 8 examples/train_fsdp2_cp.py --cp 8 --model MODEL --video clip.mp4

Each step samples a group of answers to one question, and rewards each by how near it comes to the right one.
`vlkernels plan --trainer fsdp2` picks the flags.
"""

import argparse
import os
from difflib import SequenceMatcher

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForImageTextToText, AutoProcessor

import vlkernels as vlk

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True, help="a hub name or a folder")
parser.add_argument("--video", required=True)
parser.add_argument("--question", help="by default, how many seconds the video lasts")
parser.add_argument("--answer", help="the right answer to --question")
parser.add_argument("--frames", type=int, default=180)
parser.add_argument("--max-pixels", type=int, default=501_760, help="per frame")
parser.add_argument("--group", type=int, default=16, help="completions of the prompt")
parser.add_argument("--completion-tokens", type=int, default=24)
parser.add_argument("--cp", type=int, default=1, help="ranks that share one video; the rest is data parallel")
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--learning-rate", type=float, help="by default 1e-4 with LoRA, and else 1e-6")
parser.add_argument("--lora-rank", type=int, default=32, help="0 tunes the weights themselves, kept in fp32")
parser.add_argument("--train-tower", action="store_true", help="train the vision tower too")
parser.add_argument("--no-recompute", action="store_true", help="keep every activation")
parser.add_argument("--offload", action="store_true", help="keep checkpointed activations in CPU memory")


def prepare(base: nn.Module, options: argparse.Namespace, mesh: DeviceMesh) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Patch and shard the model, and make its optimizer. It computes in the dtype that `base` comes in."""
    policy = MixedPrecisionPolicy()
    if not options.no_recompute:
        base.gradient_checkpointing_enable({"use_reentrant": False})
        base.disable_input_require_grads()  # only reentrant checkpoints need it
    if options.lora_rank:
        targets = r".*language_model.*_proj" + r"|.*visual.*(attn\.(qkv|proj)|linear_fc\d)" * options.train_tower
        adapters = LoraConfig(r=options.lora_rank, target_modules=targets)
        model = get_peft_model(base, adapters, autocast_adapter_dtype=False)
    else:
        policy = MixedPrecisionPolicy(param_dtype=base.dtype, reduce_dtype=torch.float32)
        model = base.float()  # small updates would be lost in bf16
        base.model.visual.requires_grad_(options.train_tower)
    vlk.patch(model.train(), cp_group=mesh["cp"], offload=options.offload)

    all_ranks = init_device_mesh(mesh.device_type, (mesh.size(),))  # FSDP averages over both dimensions
    for layer in base.model.language_model.layers:
        fully_shard(layer, mesh=all_ranks, mp_policy=policy)
    # The root holds the tower, which is then gathered once and not once per chunk.
    fully_shard(model, mesh=all_ranks, mp_policy=policy)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    rate = options.learning_rate or (1e-4 if options.lora_rank else 1e-6)
    return model, torch.optim.AdamW(trained, lr=rate, foreach=False)


def main(options: argparse.Namespace) -> None:
    if (options.question is None) != (options.answer is None):
        parser.error("--question and --answer go together")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size() // options.cp, options.cp), mesh_dim_names=("data", "cp"))

    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model, optimizer = prepare(AutoModelForImageTextToText.from_pretrained(options.model, dtype=dtype), options, mesh)

    processor = AutoProcessor.from_pretrained(options.model)
    video = vlk.load_video(options.video, options.frames, options.max_pixels)
    question = options.question or "How many seconds does this video last? Answer with the number alone."
    answer = options.answer or f"{video.metadata['duration']:.0f}"
    prompt = vlk.video_prompt(processor, question, video, keep_size=True)

    # The ranks of one context-parallel group get the same samples, and each group gets its own.
    torch.manual_seed(mesh["data"].get_local_rank())
    for step in range(options.steps):
        completions = vlk.sample_group(model, prompt, options.group, options.completion_tokens).tokens
        texts = processor.batch_decode(completions, skip_special_tokens=True)
        rewards = torch.tensor([SequenceMatcher(None, text.strip(), answer).ratio() for text in texts], device=device)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4) if options.group > 1 else rewards
        # On policy, this has the gradient of GRPO's clipped ratio.
        logprobs = vlk.completion_logprobs(model, [prompt], [completions])
        loss = -(advantages[:, None] * logprobs).sum() / sum(map(len, completions))
        loss.backward()  # no factor for context parallelism
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: reward {rewards.mean().item():.3f}, loss {loss.item():.5f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(parser.parse_args())
