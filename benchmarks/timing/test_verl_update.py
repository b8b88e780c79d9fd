"""One update in verl's FSDP2 engine, with the switch on and off, at verl's micro-batch of one.

Run with verl's Python: .venv-hosts/verl/bin/python -m pytest benchmarks/timing/test_verl_update.py
"""

import multiprocessing
import time
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

GROUP = 16


def serve(connection, folder, switch, frames):
    """The switch and verl's own patches change their process, so each engine has one."""
    import torch
    import torch.distributed as dist

    from instruments.hosts.verl_run import batch_of, group_rows, new_worker, save_model, set_loss, switch_on

    if switch:
        switch_on()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    worker = new_worker(save_model(folder, width=128), model={"lora_rank": 32, "exclude_modules": ".*visual.*"})
    set_loss(worker, entropy_coeff=0.0)
    rows = group_rows(worker.model_config, 0, GROUP, frames, (160, 288), answer=15)  # 0.3% of the prompt, as at 8B
    gradients, step = [], worker.engine.optimizer_step

    def keeping_the_gradients():
        trained = [parameter for parameter in worker.engine.module.parameters() if parameter.requires_grad]
        gradients[:] = [parameter.grad.full_tensor().flatten().clone() for parameter in trained]
        return step()

    worker.engine.optimizer_step = keeping_the_gradients
    while connection.recv():
        batch, start = batch_of(rows, worker, calculate_entropy=False), time.process_time()
        worker.train_mini_batch(batch)
        connection.send((len(rows[0]["prompts"]), time.process_time() - start, torch.cat(gradients).numpy()))


@pytest.mark.skipif(not find_spec("verl"), reason="needs verl: scripts/setup-host verl")
def test_update(compare, sized, tmp_path):
    frames, context = sized(smoke=4, cpu=180, gpu=180), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["instruments.hosts.verl_environment", "instruments.hosts.verl_run"])

    with ExitStack() as stack:

        def engine(name):
            near, far = context.Pipe()
            process = context.Process(target=serve, args=(far, tmp_path / name, name == "vlkernels", frames))
            process.start()
            far.close()
            stack.callback(process.kill)

            def update():
                near.send(True)
                tokens, seconds, gradients = near.recv()
                print(f"{name}: {tokens} prompt tokens, {seconds:.2f} s of CPU time")
                return {"gradients": gradients}

            return update

        entries = {"vlkernels": lambda: engine("vlkernels"), "stock": lambda: engine("stock")}
        compare(f"verl update, {frames} frames, G = {GROUP}", entries, baseline="stock", rounds=3, tolerance=1e-4)
