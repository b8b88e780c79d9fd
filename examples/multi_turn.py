"""Multi-turn GRPO on screenshots, with a small random model. Run: python examples/multi_turn.py

Each turn shows a dark or a light screen, and the policy earns a point for an even first token on a dark one, or an odd
one on a light one. All episodes start from the same screen, and the last action picks the next.
"""

import argparse

import torch
from tiny_model import tiny_model, tiny_processor
from torch import Tensor
from transformers import PreTrainedModel, ProcessorMixin

import vlkernels as vlk

Turn = dict[str, Tensor]


def observation(processor: ProcessorMixin, light: bool) -> Turn:
    screen = torch.full((3, 64, 96), 230 if light else 20, dtype=torch.uint8)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Your move?"}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=[text], images=[screen], return_tensors="pt")


def joined(turns: list[Turn]) -> Turn:
    """Ids are joined and never tokenised again, so the policy is trained on exactly what it sampled."""
    sides = {"input_ids": 1, "mm_token_type_ids": 1, "pixel_values": 0, "image_grid_thw": 0}
    return {key: torch.cat([turn[key] for turn in turns if key in turn], side) for key, side in sides.items()}


def play(model: PreTrainedModel, processor: ProcessorMixin, length: int) -> tuple[Turn, Tensor, Tensor, float]:
    """Return an episode's trajectory, its loss mask, its actions' log-probs as sampled, and its reward."""
    turns, logprobs, reward, light = [], [], 0.0, False
    for _ in range(length):
        turns.append(observation(processor, light))
        sampled = vlk.sample_group(model, joined(turns), n=1, max_new_tokens=2)
        action = sampled.tokens[0][None].cpu()
        turns.append({"input_ids": action, "mm_token_type_ids": torch.zeros_like(action)})
        logprobs.append(sampled.logprobs[0])
        reward += bool(action[0, 0] % 2) == light
        light = bool(action[0, -1] % 2)
    loss_mask = torch.cat([torch.full(turn["input_ids"].shape[1:], "pixel_values" not in turn) for turn in turns])
    return joined(turns), loss_mask, torch.cat(logprobs), reward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("--steps", 10), ("--episodes", 8), ("--turns", 3)):
        parser.add_argument(name, type=int, default=default)
    args = parser.parse_args()
    torch.manual_seed(0)
    processor = tiny_processor()
    model = vlk.patch(tiny_model(processor).to("cuda" if torch.cuda.is_available() else "cpu"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    for step in range(args.steps):
        episodes = [play(model, processor, args.turns) for _ in range(args.episodes)]
        trajectories, loss_masks, sampled, rewards = zip(*episodes, strict=True)
        logprobs = vlk.trajectory_logprobs(model, trajectories, loss_masks)

        reward = torch.tensor(rewards, device=logprobs.device)
        advantage = (reward - reward.mean()) / (reward.std() + 1e-4)
        optimizer.zero_grad()
        (-(advantage[:, None] * logprobs).mean()).backward()
        optimizer.step()
        gap = (logprobs - torch.nn.utils.rnn.pad_sequence(list(sampled), batch_first=True)).abs().max()
        print(f"step {step}: reward {reward.mean():.2f} of {args.turns}, gap to the sampled log-probs {gap:.1e}")


if __name__ == "__main__":
    main()
