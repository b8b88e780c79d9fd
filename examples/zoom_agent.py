"""An agent that skims a video, and may zoom into a time range before it answers: python examples/zoom_agent.py DATASET

DATASET is a folder of clips with a metadata.jsonl of file_name, prompt and solution. Later flags are TRL's.
"""

import sys

import torch
from datasets import load_dataset
from peft import LoraConfig
from trl import GRPOConfig, TrlParser

from vlkernels.integrations.rewards import answer_reward
from vlkernels.integrations.trl import GRPOTrainer

MODEL = "Qwen/Qwen3-VL-2B-Instruct"
SYSTEM = "You see a few small frames. Zoom in where you need more, and then answer in <answer></answer>."


class Player:
    """One episode's environment. Its public methods are the tools."""

    def reset(self, media: list[str], **_: object) -> None:
        (self.video,) = media

    def zoom(self, start: float, end: float) -> dict[str, object]:
        """Watch a part of the video again, with more and larger frames.

        Args:
            start: Where the part begins, in seconds.
            end: Where it ends, in seconds.
        """
        part = {"video_start": start, "video_end": end, "num_frames": 8, "max_pixels": 256 * 32 * 32}
        return {"type": "video", "video": self.video, **part}


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        raise SystemExit(__doc__)
    parser = TrlParser(GRPOConfig)
    # A tool's tokens count toward the completion's length, and a zoom has about 1,100.
    parser.set_defaults(output_dir="output", max_completion_length=3072, max_tool_calling_iterations=2)
    parser.set_defaults(learning_rate=1e-5, use_cpu=not torch.cuda.is_available())
    (args,) = parser.parse_args_into_dataclasses(sys.argv[2:])
    args.model_init_kwargs = {"dtype": "bfloat16"}
    trainer = GRPOTrainer(
        MODEL,
        answer_reward,
        args,
        load_dataset(sys.argv[1], split="train"),
        peft_config=LoraConfig(target_modules=["q_proj", "v_proj"]),
        environment_factory=Player,
        system_prompt=SYSTEM,
        frames=32,
        max_pixels=64 * 32 * 32,
        freeze_tower=True,
    )
    trainer.train()


if __name__ == "__main__":
    main()
