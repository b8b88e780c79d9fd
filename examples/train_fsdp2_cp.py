"""GRPO updates with FSDP2, context parallelism and LoRA.

    torchrun --standalone --nproc-per-node 8 examples/train_fsdp2_cp.py --cp 8 --model MODEL --video clip.mp4

The completions and rewards are fixed stand-ins for a rollout engine's, so the loss can be seen to fall.
"""

import argparse
import os

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForImageTextToText, AutoProcessor

import vlkernels as vlk

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True, help="a hub name or a folder")
parser.add_argument("--video", required=True)
parser.add_argument("--frames", type=int, default=180)
parser.add_argument("--cp", type=int, default=1, help="ranks that share one video; the rest is data parallel")
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--offload", action="store_true", help="keep checkpointed activations in host memory")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size() // options.cp, options.cp), mesh_dim_names=("data", "cp"))
all_ranks = init_device_mesh(device, (dist.get_world_size(),))  # FSDP averages over both dimensions

torch.manual_seed(0)
dtype = torch.bfloat16 if device == "cuda" else torch.float32
host = AutoModelForImageTextToText.from_pretrained(options.model, dtype=dtype)
host.gradient_checkpointing_enable({"use_reentrant": False})
model = get_peft_model(host, LoraConfig(r=32, target_modules=r".*language_model.*_proj"), autocast_adapter_dtype=False)
vlk.patch(model.train(), cp_group=mesh["cp"], offload=options.offload)
for layer in host.model.language_model.layers:
    fully_shard(layer, mesh=all_ranks)
fully_shard(model, mesh=all_ranks)  # holds the tower, which is then gathered once and not once per chunk
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)

# The ranks of one context-parallel group must have the same batch, so data is seeded by the data rank.
video = vlk.load_video(options.video, options.frames, max_pixels=501_760)
prompt = vlk.video_prompt(AutoProcessor.from_pretrained(options.model), "What happens?", video, keep_size=True)
rollout = torch.Generator().manual_seed(mesh["data"].get_local_rank())
completions, rewards = list(torch.randint(256, (16, 24), generator=rollout)), torch.rand(16, generator=rollout)
advantages = ((rewards - rewards.mean()) / rewards.std()).to(device)[:, None]

with torch.no_grad():
    old_logprobs = vlk.completion_logprobs(model, [prompt], [completions])
for step in range(options.steps):
    ratio = (vlk.completion_logprobs(model, [prompt], [completions]) - old_logprobs).exp()
    loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    loss.backward()  # no factor for context parallelism
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.5f}", flush=True)
dist.destroy_process_group()
