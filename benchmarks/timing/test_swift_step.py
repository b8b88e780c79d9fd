"""One step of ms-swift's GRPO trainer, with and without the plugin: preprocessing, the passes and the optimizer.

Run with ms-swift's Python: .venv-hosts/swift/bin/python -m pytest benchmarks/timing/test_swift_step.py
"""

import multiprocessing
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

GROUP = 16


def serve(connection, folder, plugin, flags, completion_tokens):
    """The plugin changes its process, so each trainer has one."""
    import instruments.hosts.megatron_environment  # noqa: F401

    # isort: split
    import torch
    import torch.distributed as dist

    from instruments.hosts.swift_run import Rollouts, Run

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    run = Run(folder, plugin, Rollouts((completion_tokens,)), **flags)
    adapters = dict(run.trainer.unwrapped_models[0].named_parameters())
    for name in [name for name in adapters if "lora_A" in name]:  # their first values depend on what was imported
        adapters[name].data.normal_(std=1 / 8, generator=torch.Generator().manual_seed(len(name)))
    while connection.recv():
        run.step()
        if plugin:
            print("prompt tokens:", (run.micro_batches()[0]["pack"].packed.pack.uses == GROUP).sum(), flush=True)
        # These start at zero, so after the first step they are its update.
        connection.send(torch.cat([adapters[name].data.flatten() for name in adapters if "lora_B" in name]).numpy())


def save_files(folder, frames):
    import instruments.hosts.megatron_environment  # noqa: F401

    # isort: split
    from instruments.hosts.swift_run import save_dataset, save_model, save_video

    save_model(folder / "model", width=128)
    video = save_video(folder / "video", frames, (192, 256), seed=0)  # ms-swift keeps multiples of 64
    save_dataset(folder / "data.jsonl", [("<video>What happens?", {"videos": [video]})])


@pytest.mark.skipif(not find_spec("swift"), reason="needs ms-swift: scripts/setup-host swift")
def test_step(compare, sized, tmp_path, monkeypatch):
    monkeypatch.setenv("LOG_LEVEL", "ERROR")
    frames, context = sized(smoke=4, cpu=180, gpu=180), multiprocessing.get_context("spawn")
    (saving := context.Process(target=save_files, args=(tmp_path, frames))).start()
    saving.join()
    flags = {"model": tmp_path / "model", "dataset": tmp_path / "data.jsonl", "tuner_type": "lora", "lora_rank": 32}
    flags |= {"num_generations": GROUP, "global_batch_size": GROUP, "lr": 1e-4}

    with ExitStack() as stack:

        def trainer(plugin):
            near, far = context.Pipe()
            # The prompt has about 5,200 tokens, so 15 are 0.3% of it.
            process = context.Process(target=serve, args=(far, tmp_path, plugin, flags, 15))
            process.start()
            far.close()
            stack.callback(process.kill)
            return lambda: near.send(True) or {"update": near.recv()}

        entries = {"vlkernels": lambda: trainer(True), "stock": lambda: trainer(False)}
        compare(
            f"ms-swift GRPO step, {frames} frames, G = {GROUP}", entries, baseline="stock", rounds=3, tolerance=1e-4
        )
