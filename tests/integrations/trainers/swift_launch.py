"""The example's launch script, scaled down, through ms-swift's whole pipeline beside a real vLLM."""

import instruments.hosts.engine_environment  # noqa: F401  vLLM's settings, before it is imported

# isort: split
import gc
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread

import torch
from megatron.core.dist_checkpointing.strategies.filesystem_async import get_write_results_queue
from swift.megatron import megatron_rlhf_main
from swift.megatron.pipelines.train import sft
from swift.megatron.pipelines.train.rlhf import MegatronRLHF
from swift.megatron.trainers.rollout_mixin import MegatronRolloutMixin
from swift.rlhf_trainers.utils import encode_sample
from swift.rlhf_trainers.vllm_client import VLLMClient

from instruments.hosts import vllm_stand_ins
from instruments.hosts.resume_stand_ins import install_fused_adam
from instruments.hosts.swift_run import enter_rank, words_of
from tests.support.processes import ROOT
from vlkernels.cli.plugins import plugin_path

SCRIPT = ROOT / "examples" / "swift_grpo_180_frames.sh"
FRAMES = 8
SMALL_VIDEOS = {"FPS_MAX_FRAMES": str(FRAMES), "VIDEO_MIN_TOKEN_NUM": "1", "VIDEO_MAX_TOKEN_NUM": "8"}
SCALED_DOWN = {
    "dataset": "build/swift-clips/train.jsonl#4",  # two generations of two steps
    "model_type": "qwen3_vl",
    "template": "qwen3_vl",
    "reward_funcs": "direction sum_of_ids",  # a random model earns nothing from the first
    "num_generations": 4,
    "global_batch_size": 4,
    "steps_per_generation": 2,
    "max_completion_length": 6,
    "max_length": 1024,
    "vllm_max_model_len": 1024,
    "lr": 0.01,
    "save_steps": 2,
    "logging_steps": 1,
    "add_version": False,
    "check_model": False,
    # For a CPU.
    "torch_dtype": "float32",
    "fp16": False,
    "bf16": False,
    "use_cpu_initialization": True,
    "bias_activation_fusion": False,
    "dataloader_num_workers": 0,
    "dataloader_pin_memory": False,
    "vllm_enforce_eager": True,
}


def run_script(folder, *arguments, transformer_engine=True):
    """The script's result, and the arguments and environment with which it called `megatron`, if it did."""
    (programs := folder / "programs").mkdir(exist_ok=True)
    (call := folder / "call.json").unlink(missing_ok=True)
    recorder = f"import json, os, sys; json.dump([sys.argv[1:], dict(os.environ)], open({str(call)!r}, 'w'))"
    (programs / "megatron").write_text(f"#!{sys.executable}\n{recorder}\n")
    (programs / "megatron").chmod(0o755)
    environment = {"PATH": os.pathsep.join([str(programs), str(Path(sys.executable).parent), os.environ["PATH"]])}
    if transformer_engine:
        (programs / "transformer_engine" / "pytorch").mkdir(parents=True, exist_ok=True)
        environment["PYTHONPATH"] = str(programs)
    result = subprocess.run([SCRIPT, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if not call.exists():
        return result, None, None
    words, exported = json.loads(call.read_text())
    return (
        result,
        words,
        {name: value for name, value in exported.items() if name.isupper() and name not in environment},
    )


def launch(rank, folder, words, environment, flags, prepare=None):
    """Each step's loss, and for each sample its prompt ids and log-probs, from the engine and from the trainer."""
    gc.freeze()  # the hosts collect at every offload, which would walk all their modules
    os.chdir(folder)
    os.environ.update(environment | SMALL_VIDEOS)
    enter_rank(flags["model"])
    vllm_stand_ins.install()
    install_fused_adam()
    sft.plot_images = lambda *_: None  # a third of a run's time
    get_write_results_queue("fork")  # a spawned process would import the hosts again
    # Weights reach a server through NCCL. It loads the same ones itself, which holds for one generation.
    VLLMClient.init_communicator = VLLMClient.close_communicator = lambda *_, **__: None
    if flags.get("vllm_mode") == "server":
        MegatronRolloutMixin._move_model_to_vllm = lambda _: None
    engine = json.loads(words[words.index("--vllm_engine_kwargs") + 1]) | vllm_stand_ins.ENGINE_OPTIONS
    engine["mm_processor_kwargs"]["videos_kwargs"]["size"]["longest_edge"] = FRAMES * 8 * 1024

    seen = {"losses": [], "prompts": [], "logprobs": [], "frames": []}
    prepare_trainer = MegatronRLHF.prepare_trainer

    def prepare_watched(pipeline):
        trainer = prepare_trainer(pipeline)
        _watch(trainer, seen)
        if prepare:
            prepare(trainer)
        return trainer

    MegatronRLHF.prepare_trainer = prepare_watched
    assert words[0] == "rlhf"
    megatron_rlhf_main([*words[1:], *words_of(SCALED_DOWN | flags), "--vllm_engine_kwargs", json.dumps(engine)])
    return seen


def _watch(trainer, seen):
    generate, merge, log = trainer._generate_and_score_completions, trainer._postprocess_rollout_outputs, trainer.on_log

    def generate_watched(inputs):
        torch.manual_seed(trainer.state.iteration)  # the engine's draws are in no checkpoint
        batches = generate(inputs)
        for batch in (batch["grpo_batch"] for batch in batches):
            mask = batch.completion_mask
            seen["logprobs"].append((batch.rollout_per_token_logps[mask], batch.old_per_token_logps[mask]))
        return batches

    def merge_watched(samples, outputs):
        merged = merge(samples, outputs)
        for sample, output in zip(merged, outputs, strict=True):
            encoded = encode_sample(sample, trainer.template)
            prompt = [id for id, label in zip(encoded["input_ids"], encoded["labels"], strict=True) if label == -100]
            seen["prompts"].append((list(output.response.prompt_token_ids), prompt))
        return merged

    def log_watched(logs, *args, **kwargs):
        log(logs, *args, **kwargs)
        seen["losses"].append(float(logs["loss"]))

    trainer._generate_and_score_completions, trainer._postprocess_rollout_outputs = generate_watched, merge_watched
    trainer.on_log = log_watched
    vllm_stand_ins.watch_frames(seen["frames"].append)


@contextmanager
def serving(folder, model, environment):
    """`swift rollout` as users start it, with no Transformer Engine. Gives its port, and what its engine was handed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    noted, stand_ins = folder / "frames.jsonl", folder / "stand_ins.py"
    stand_ins.write_text(
        f"from {vllm_stand_ins.__name__} import install_in_server\ninstall_in_server({str(noted)!r})\n"
    )
    flags = {name: SCALED_DOWN[name] for name in ("model_type", "template", "torch_dtype", "vllm_max_model_len")}
    flags |= {"model": model, "host": "127.0.0.1", "port": port, "vllm_enforce_eager": True, "log_level": "info"}
    budget = {"videos_kwargs": {"size": {"shortest_edge": 4096, "longest_edge": FRAMES * 8 * 1024}}}
    engine = json.dumps(vllm_stand_ins.ENGINE_OPTIONS | {"mm_processor_kwargs": budget})
    command = [Path(sys.executable).with_name("swift"), "rollout", *words_of(flags), "--vllm_engine_kwargs", engine]
    server = subprocess.Popen(
        [*command, "--external_plugins", plugin_path("swift"), stand_ins],
        env=os.environ | environment | SMALL_VIDEOS | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        said = []
        for line in server.stdout:
            said.append(line)
            if "Uvicorn running" in line or "startup failed" in line:
                break
        assert "Uvicorn running" in said[-1], "".join(said)
        Thread(target=server.stdout.read, daemon=True).start()  # or a full pipe would stop it
        yield port, lambda: list(map(json.loads, noted.read_text().splitlines()))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
