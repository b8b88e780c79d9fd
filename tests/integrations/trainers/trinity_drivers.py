"""Trinity-RFT's real plugin loader, config, trainer and worker, on CPU ranks in place of Ray's actors."""

import instruments.hosts.verl_environment  # noqa: F401

# isort: split
import asyncio
import os
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import trinity
from omegaconf import OmegaConf
from trinity.common.config import load_config
from trinity.common.experience import EID, Experience
from trinity.trainer.verl import trainer as trainers
from trinity.utils.plugin_loader import load_plugins
from verl.utils import attention_utils, npu_flash_attn_utils
from verl.utils import tensordict_utils as tu
from verl.workers.engine import EngineRegistry

from instruments.hosts.verl_run import as_ray_would, group_rows
from tests.support.processes import ROOT
from vlkernels.cli.plugins import plugin_path

COPY = Path(trinity.__file__).parent / "plugins/vlkernels_trinity.py"


def switch_on():
    """What `trinity run --plugin-dir` does."""
    os.environ["TRINITY_PLUGIN_DIRS"] = str(plugin_path("trinity"))
    load_plugins()


class Ranks:
    """Ray's worker group. Every rank is also the driver, and so takes its own part of a batch."""

    def __init__(self, worker):
        self.worker, self.engine, self.set_trinity_config = worker, worker.actor.engine, worker.set_trinity_config
        self._dispatch_info = {"actor": list(range(self.engine.get_data_parallel_size()))}

    def execute_func_rank_zero(self, ask):
        return self.worker.execute_func_rank_zero(ask)

    def __getattr__(self, name):
        def call(batch):
            mine = tu.chunk_tensordict(batch, self.engine.get_data_parallel_size())[
                self.engine.get_data_parallel_rank()
            ]
            output, outputs = getattr(self.worker, name)(mine), [None] * dist.get_world_size()
            rows = None if output is None else {key: list(v.unbind()) for key, v in output.exclude("metrics").items()}
            dist.all_gather_object(outputs, output if output is None else (rows, tu.get(output, "metrics")))
            parts, metrics = zip(*filter(None, outputs), strict=True)
            joined = {
                key: tu.nested_tensor_from_tensor_list([r for part in parts for r in part[key]]) for key in parts[0]
            }
            return tu.get_tensordict(joined, {"metrics": metrics[0]})

        return call


def new_trainer(folder, rows, cp=1, tokens=100, lora=None, balance=True):
    """From the example's file, for the small model."""
    settings = {
        "algorithm": {
            "optimizer": {"lr": 0.0},
            "kl_loss_fn_args": {"kl_coef": 0.1},
            "entropy_loss_fn_args": {"entropy_coef": 0.01},
        },
        "trainer": {"grad_clip": 1e9, "balance_batch": balance},
    }
    if lora:
        settings["model"] = {"lora_configs": [{"path": lora, "lora_rank": 4}]}
        settings["synchronizer"] = {"sync_method": "checkpoint"}
    return trainer_of(settings, folder, rows, cp, tokens)


def trainer_of(settings, folder, rows, cp, tokens, capability=(8, 0)):
    """Build a trainer from `settings`, with the example's data and explorer."""

    def start_workers(trainer):
        (role, kind), *_ = trainer.role_worker_mapping.items()
        worker = kind.__ray_actor_class__(config=trainer.config, role=str(role))
        worker.init_model()
        trainer.actor_rollout_wg = trainer.ref_policy_wg = Ranks(worker)

    as_ray_would()
    os.environ.update(MODEL=folder, DATA=folder)
    torch.cuda.get_device_capability = lambda _: capability
    attention_utils._get_attention_functions = lambda: [
        getattr(npu_flash_attn_utils, name) for name in ("index_first_axis", "pad_input", "rearrange", "unpad_input")
    ]  # flash-attn's, in plain PyTorch
    for engines in EngineRegistry._engines["language_model"].values():
        engines["cpu"] = engines.get("cuda")
    trainers.VERLTrainer._init_workers = start_workers
    trainers.CheckpointMonitor = SimpleNamespace(get_actor=lambda **_: None)

    example, path = OmegaConf.load(ROOT / "examples/trinity_grpo.yaml"), f"{folder}/run{os.getpid()}"
    del example.trainer  # so that the strategy is Trinity's default
    OmegaConf.save(OmegaConf.merge(example, settings), f"{path}.yaml")
    config = load_config(f"{path}.yaml")
    config.cluster.gpu_per_node = dist.get_world_size() + config.explorer.rollout_model.engine_num
    config.buffer.train_batch_size, config.ignore_validator_suggestions = rows, True
    vars(config.trainer).update(ulysses_sequence_parallel_size=cp, max_token_len_per_gpu=tokens // cp)
    engine = {"fsdp_config": {"mixed_precision": {"param_dtype": "fp32"}}}
    overrides = {"model": {"override_config": {"attn_implementation": "sdpa"}}, "actor": engine, "ref": engine}
    config.trainer.trainer_config, config.checkpoint_root_dir = overrides, path
    with chdir(folder):
        trainer = trainers.VERLTrainer(config.check_and_update())
    asyncio.run(trainer.prepare())
    return trainer


def experiences(trainer, prompts, group, **sizes):
    """A text model's prompts differ in length, so that Trinity's balancing scatters their groups."""
    model, found = trainer.actor_rollout_wg.worker.actor.model_config, []
    for prompt in range(prompts):
        uid = prompt if model.processor else 5**prompt
        for run, row in enumerate(group_rows(model, uid, group, **{"frames": 2} | sizes)):
            media = {name: value.clone() for name, value in row["multi_modal_inputs"].items()}
            if media:
                media["mm_token_type_ids"] = 2 * (row["prompts"][None] == model.processor.video_token_id).long()
            scores = {"logprobs": row["old_log_probs"], "advantages": row["advantages"], "returns": row["advantages"]}
            ids = {"eid": EID(0, prompt, run), "tokens": row["input_ids"], "prompt_length": len(row["prompts"])}
            found.append(Experience(**ids, **scores, reward=float(run), multi_modal_inputs=media or None))
    return found
