"""One update of `swift rlhf` on a video, with and without the plugin: decoding, the passes and the optimizer.

The completions are given, and the KL reference is ms-swift's default. Run with ms-swift's Python:
.venv-hosts/swift/bin/python -m pytest benchmarks/timing/test_swift_rlhf.py -s
"""

import multiprocessing
import time
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

GROUP = 16


def serve(connection, folder, plugin, frames):
    """Train, and wait for a word before each step. The plugin changes its process, so each trainer has one."""
    from instruments.hosts.swift_rlhf_run import GivenRollouts, TrainerCallback, save_rows, trainer_for

    # isort: split
    import torch
    import torch.distributed as dist

    from instruments.hosts.trl_run import save_clip, save_model

    class Paced(TrainerCallback):
        def on_step_begin(self, *_, **__):
            connection.recv()
            self.started = time.process_time()

        def on_step_end(self, *_, model, **__):
            print(f"{'vlkernels' if plugin else 'stock'}: {time.process_time() - self.started:.2f} CPU s", flush=True)
            # These start at zero, so after the first step they are its update.
            adapters = [weight.data.flatten() for name, weight in model.named_parameters() if "lora_B" in name]
            connection.send(torch.cat(adapters).numpy())

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    rows = [("<video>What happens?", {"videos": [save_clip(folder / "clip.mp4", frames, (192, 256))]})] * 8
    flags = {"model": save_model(folder / "model", width=128), "dataset": save_rows(folder / "data.jsonl", rows)}
    flags |= {"tuner_type": "lora", "lora_rank": 32, "learning_rate": 1e-4, "max_steps": 8, "num_generations": GROUP}
    flags |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": GROUP}
    # The prompt has about 5,200 tokens, so 15 are 0.3% of it.
    trainer_for(folder / "output", plugin, GivenRollouts((15,)), Paced(), **flags).train()


@pytest.mark.skipif(not find_spec("swift"), reason="needs ms-swift: scripts/setup-host swift")
def test_update(compare, sized, tmp_path, monkeypatch):
    monkeypatch.setenv("LOG_LEVEL", "ERROR")
    frames, context = sized(smoke=4, cpu=180, gpu=180), multiprocessing.get_context("spawn")

    with ExitStack() as stack:

        def trainer(plugin):
            near, far = context.Pipe()
            process = context.Process(target=serve, args=(far, tmp_path / str(plugin), plugin, frames))
            process.start()
            far.close()
            stack.callback(process.kill)
            return lambda: near.send(True) or {"update": near.recv()}

        entries = {"vlkernels": lambda: trainer(True), "stock": lambda: trainer(False)}
        compare(f"swift rlhf update, {frames} frames, G = {GROUP}", entries, baseline="stock", rounds=3, tolerance=1e-4)
