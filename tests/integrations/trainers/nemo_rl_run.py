"""A GRPO step's calls of NeMo-RL's real `Policy` and Megatron worker. Every rank runs the driver, in Ray's place."""

# ruff: noqa: E402
import logging
import os
import pickle
import pkgutil
from functools import partial
from pathlib import Path
from queue import Queue
from types import SimpleNamespace
from unittest import mock

from tests.integrations.trainers.source_hosts import STORE, UNUSED_BY_BRIDGE, need

need("nemo_rl", "fastapi", "pynvml", "swanlab", "uvicorn", "zmq", *UNUSED_BY_BRIDGE)

from tests.integrations.trainers import expert_stand_ins

expert_stand_ins.install()

import nemo_rl
import ray
import torch
import torch.distributed as dist
import transformers
from megatron.core import mpu
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.utils import unwrap_model
from megatron.training.config.instantiate_utils import InstantiationMode
from nemo_rl.algorithms import grpo
from nemo_rl.algorithms.loss import ClippedPGLossFn
from nemo_rl.data.multimodal_utils import PackedTensor
from nemo_rl.distributed.batched_data_dict import BatchedDataDict
from nemo_rl.distributed.ray_actor_environment_registry import get_actor_python_env
from nemo_rl.models.megatron import setup
from nemo_rl.models.policy import lm_policy
from nemo_rl.models.policy.utils import resolve_policy_worker_cls
from nemo_rl.models.policy.workers import megatron_policy_worker
from nemo_rl.utils.config import load_config, parse_hydra_overrides, register_omegaconf_resolvers
from omegaconf import OmegaConf
from torch.nn.utils.rnn import pad_sequence

from instruments.hosts import fla_stand_ins
from tests.integrations.trainers.source_runs import Watch, providers_without_fusions

EXAMPLES = Path(nemo_rl.__file__).parents[1] / "examples"
torch.Tensor.pin_memory = torch.Tensor.clone  # offloading frees the original


def overrides_for(folder, more=""):
    megatron = """
        enabled=true apply_rope_fusion=false bias_activation_fusion=false moe_permute_fusion=false
        checkpoint.async_save=false optimizer.bf16=false optimizer.use_precision_aware_optimizer=false
        optimizer.lr=1e-3 optimizer.adam_eps=1e-2 scheduler.lr_warmup_iters=0 train_iters=10
    """
    return [
        *(f"++policy.megatron_cfg.{part}" for part in megatron.split()),
        *f"""
            policy.model_name={folder} policy.precision=float32 policy.dtensor_cfg.enabled=false
            policy.train_global_batch_size=16 policy.train_micro_batch_size=1 policy.max_total_sequence_length=128
            policy.generation.temperature=0.7 policy.sequence_packing.enabled=false policy.max_grad_norm=1e9
            loss_fn.reference_policy_kl_penalty=0.1
            grpo.num_prompts_per_step=4 grpo.num_generations_per_prompt=4 {more}
        """.split(),
    ]


def configure(folder, more=""):
    return loaded(EXAMPLES / "configs/grpo_math_1B.yaml", overrides_for(folder, more))


def recipe(file, folder, ranks, more=""):
    """One of NeMo-RL's own, with our sizes and paths, in float32 and without the kernels that need a GPU."""
    megatron = """
        apply_rope_fusion=false bias_activation_fusion=false moe_permute_fusion=false checkpoint.async_save=false
        optimizer.bf16=false optimizer.use_precision_aware_optimizer=false train_iters=100
        gradient_accumulation_fusion=false use_fused_weighted_squared_relu=false
    """
    sizes = f"""
        policy.model_name={folder} policy.precision=float32 policy.train_global_batch_size=16
        grpo.num_prompts_per_step=4 grpo.num_generations_per_prompt=4 policy.max_total_sequence_length=256
        cluster.num_nodes=1 cluster.gpus_per_node={ranks} {more}
    """
    return loaded(EXAMPLES / file, [*(f"++policy.megatron_cfg.{part}" for part in megatron.split()), *sizes.split()])


def loaded(file, overrides):
    register_omegaconf_resolvers()
    config = parse_hydra_overrides(load_config(file), overrides)
    return grpo.MasterConfig(**OmegaConf.to_container(config, resolve=True))


def batch_of(rows):
    def padded(values):
        batch = pad_sequence(list(values), batch_first=True)
        return torch.nn.functional.pad(batch, (0, batch.shape[1] % 2))  # for sequence parallelism

    mask = padded(row.mask for row in rows).long()
    data = BatchedDataDict(
        input_ids=padded(row.ids for row in rows),
        input_lengths=torch.tensor([len(row.ids) for row in rows]),
        token_mask=mask,
        sample_mask=(torch.arange(len(rows)) != 5).float(),
        rewards=torch.tensor([row.reward - 0.5 for row in rows]),
        generation_logprobs=-6.0 * mask,
        advantages=torch.tensor([row.reward - 0.5 for row in rows])[:, None].expand_as(mask).clone(),
    )
    for name in {name for row in rows for name in row.media}:
        data[name] = PackedTensor([row.media[name].clone() if name in row.media else None for row in rows], 0)
    return data


class _FirstDevice(str):
    """The worker checks that it is on GPU 0."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (0, str(self))


class _ThisRank:
    """For `RayWorkerGroup`."""

    def __init__(self, cluster, builder, sharding_annotations, **_):
        stock = resolve_policy_worker_cls(f"{megatron_policy_worker.__name__}.MegatronPolicyWorker", builder.args[0])
        assert get_actor_python_env(builder.ray_actor_class_fqn) == get_actor_python_env(stock)
        self.cluster, self.bytes_sent = cluster, []
        kind = pkgutil.resolve_name(builder.ray_actor_class_fqn).__ray_actor_class__
        with (
            mock.patch.object(megatron_policy_worker, "setup_distributed"),  # the rank has joined
            mock.patch.object(megatron_policy_worker, "apply_transformer_engine_patch"),
            providers_without_fusions(),
            # v0.7.0 reads a converted checkpoint's config strictly, and a later Megatron-Bridge writes more in it.
            mock.patch.object(
                setup, "InstantiationMode", SimpleNamespace(STRICT=InstantiationMode.LENIENT), create=True
            ),
            mock.patch.object(setup, "set_jit_fusion_options"),
            mock.patch.object(filesystem_async, "get_write_results_queue", lambda *_, **__: Queue()),  # or it spawns
            mock.patch.object(setup, "initialize_megatron", partial(setup.initialize_megatron, allow_no_cuda=True)),
            mock.patch("megatron.bridge.training.initialize.compile_helpers"),
            mock.patch("torch.cuda.device_count", lambda: 1),
            mock.patch("torch.cuda.current_device", lambda: _FirstDevice("cpu")),
        ):
            self.worker = kind(*builder.args, **builder.kwargs)

    def run_all_workers_sharded_data(self, method, data, common_kwargs=None, **_):
        sent = pickle.dumps(data[mpu.get_data_parallel_rank()])
        self.bytes_sent.append(len(sent))
        return getattr(self.worker, method)(data=pickle.loads(sent), **common_kwargs or {})

    def run_all_workers_single_data(self, method):
        return [ray.put(getattr(self.worker, method)())]

    def get_all_worker_results(self, mine):
        results = [None] * mpu.get_data_parallel_world_size()
        dist.all_gather_object(results, mine, mpu.get_data_parallel_group())
        return results

    def shutdown(self, **_):
        return True


def without_workers(policy_class, config, ranks):
    return _policy(policy_class, config, ranks, mock.MagicMock())


def _policy(policy_class, config, ranks, workers):
    os.environ.update(TORCH_CUDA_ARCH_LIST="9.0", CUDA_DEVICE_MAX_CONNECTIONS="1")
    cluster = SimpleNamespace(world_size=lambda: ranks, _sorted_bundle_indices=None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.policy["model_name"])
    with mock.patch.multiple(lm_policy, RayWorkerGroup=workers, RayQueue=lambda: None):
        return pkgutil.resolve_name(policy_class)(cluster=cluster, config=config.policy, tokenizer=tokenizer)


def update(rank, policy_class, config, cache, batches, change=None):
    """Each step's gradients and metrics, and what ran. `change` gets the model first."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(dist.get_world_size()), NRL_MEGATRON_CHECKPOINT_DIR=str(cache))
    STORE.folder = cache
    if "qwen3.5" in config.policy["model_name"]:
        fla_stand_ins.install()
    policy = _policy(policy_class, config, dist.get_world_size(), _ThisRank)
    worker, logprobs = policy.worker_group.worker, []
    for name, value in worker.reference_state_dict.items():
        if name.endswith("output_layer.weight"):
            value.mul_(0.9)
    if change:
        change(unwrap_model(worker.model))
    watch = Watch(worker.model, worker.optimizer)
    with watch.logging(logging.getLogger("nemo_rl.vlkernels")):
        for data in batches:
            data["prev_logprobs"] = policy.get_logprobs(data)["logprobs"]
            data["reference_policy_logprobs"] = policy.get_reference_policy_logprobs(data)["reference_logprobs"]
            logprobs += [data[name] * data["token_mask"] for name in ("prev_logprobs", "reference_policy_logprobs")]
            watch.metrics.append(_metrics(policy.train(data, ClippedPGLossFn(config.loss_fn))))
    quantizers = worker.get_quantizer_stats()["enabled"] if config.policy.get("quant_cfg") else 0
    return watch.result(logprobs=logprobs, quantizers=quantizers, bytes_sent=policy.worker_group.bytes_sent)


def _metrics(results):
    metrics = {"global loss": results["loss"].sum().item(), "grad_norm": results["grad_norm"].item()}
    for name, values in results["all_mb_metrics"].items():
        values = torch.tensor(values, dtype=torch.float64)
        if name in ("lr", "wd", "global_valid_seqs", "global_valid_toks"):  # each micro-batch repeats its step's
            values = values.unique()
        kinds = {"min": torch.min, "max": torch.max}
        metrics[name] = kinds.get(name.rpartition("_")[2], torch.sum)(values[values.isfinite()]).item()
    return metrics
