"""One update of TRL's GRPO trainer on given completions: its micro-batches, its loss and the optimizer's step.

Stock is TRL on the unpatched model, handed the processed pixels that it would drop. Ours also decodes the clip.
Neither is checkpointed, which is the stock trainer at its best.
Run with TRL's Python: .venv-hosts/trl/bin/python -m pytest benchmarks/timing/test_trl_update.py
"""

from importlib.util import find_spec

import pytest
import torch
from transformers import TrainerCallback

import vlkernels as vlk
from instruments.steps import flat_gradients
from vlkernels.backends.transformers.demo_models import stock_prompt
from vlkernels.models.small import small_processor

GROUP, QUESTION = 16, "What happens?"


@pytest.mark.skipif(not find_spec("trl"), reason="needs TRL: scripts/setup-host trl")
def test_update(compare, sized, tmp_path):
    import datasets
    import peft
    import trl

    from instruments.hosts.trl_run import QUIET, StockWithVideo, save_clip, save_model
    from vlkernels.integrations.trl import GRPOTrainer

    frames, model = sized(smoke=4, cpu=180, gpu=180), save_model(tmp_path / "model", width=128)
    clip = save_clip(tmp_path / "clip.mp4", frames, (160, 288))
    rows = datasets.Dataset.from_list([{"prompt": QUESTION, "video": clip}])
    prompt = stock_prompt(small_processor(), vlk.load_video(clip, frames), QUESTION)
    completions = torch.randint(256, (GROUP, 14), generator=torch.Generator().manual_seed(0)).tolist()
    rollouts = {"prompt_ids": prompt["input_ids"].tolist() * GROUP, "completion_ids": completions, "logprobs": None}

    def reward(completion_ids, **_):
        return [ids[0] % 2 for ids in completion_ids]

    def trainer(kind):
        sizes = {"num_generations": GROUP, "per_device_train_batch_size": 1, "gradient_accumulation_steps": GROUP}
        args = trl.GRPOConfig(str(tmp_path), max_steps=1, activation_checkpointing=False, **sizes, **QUIET)
        args.max_grad_norm = 1e9  # clipping would hide a wrong scale
        lora = peft.LoraConfig(r=8, target_modules=r".*language_model.*_proj")
        torch.manual_seed(0)  # for the adapters
        built = kind(model, reward, args, rows, peft_config=lora, rollout_func=lambda *_: dict(rollouts))
        built.prompts = [prompt]
        outcome = {}

        class Keeping(TrainerCallback):
            def on_pre_optimizer_step(self, *_, **__):
                outcome["gradients"] = flat_gradients(built.model)

        built.add_callback(Keeping)
        return lambda: built.train() and dict(outcome)

    entries = {"vlkernels": lambda: trainer(GRPOTrainer), "stock": lambda: trainer(StockWithVideo)}
    case = f"TRL GRPO update, {prompt['input_ids'].numel():,} prompt tokens, G = {GROUP}"
    compare(case, entries, baseline="stock", rounds=3, tolerance=1e-4)
