"""A rollout and an update as slime makes them: its own flags, rollout manager and training actor, without Ray."""

# ruff: noqa: E402
import asyncio
import logging
import os
import sys
from contextlib import ExitStack
from functools import partialmethod
from pathlib import Path
from unittest import mock

from tests.integrations.trainers.source_hosts import STORE, UNUSED_BY_BRIDGE, need

need("slime", "pybase64", "sglang", "sglang_router", "torch_memory_saver", "zstandard", *UNUSED_BY_BRIDGE)

import torch
import torch.distributed as dist
import transformers
from megatron.core.fusions import fused_cross_entropy
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy
from megatron.core.transformer.moe import moe_utils
from megatron.core.utils import unwrap_model
from PIL import Image
from slime.backends.megatron_utils import actor, model
from slime.ray import rollout
from slime.rollout import sglang_rollout
from slime.utils import arguments
from slime.utils.reloadable_process_group import ReloadableProcessGroup
from slime.utils.types import Sample

from tests.integrations.trainers.source_runs import Watch

ON = "--custom-megatron-init-path vlkernels.integrations.slime.init"
CHECKOUT = Path(arguments.__file__).parents[2]
HAS_BRIDGE = (CHECKOUT / "slime/utils/megatron_bridge_utils.py").exists()

vars(moe_utils).setdefault("te_general_gemm", None)  # without Transformer Engine, 0.16 leaves it undefined

for name in ("all_gather_single", "reduce_scatter_single"):  # newer than the torch in slime's image
    setattr(ReloadableProcessGroup, name, partialmethod(ReloadableProcessGroup._fwd, name))

# v0.3.0 scores with the fused one, whose backward rounds even float32 gradients to bfloat16.
fused_cross_entropy.fused_vocab_parallel_cross_entropy = lambda logits, ids, _: vocab_parallel_cross_entropy(
    logits, ids
)

if hasattr(actor, "accelerator"):

    class _Cpu(actor.accelerator.CUDAAccelerator):
        def is_available(self):
            return True

        def current_device(self):
            return "cpu"

        def device(self, *_):
            return torch.device("cpu")

    actor.accelerator.set_accelerator(_Cpu())


def parsed(words):
    with (
        mock.patch.object(sys, "argv", ["train.py", *words]),
        mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="1"),
        mock.patch.object(arguments, "RouterArgs", create=True),
    ):
        return arguments.parse_args()


def parse(folder, ranks, flags):
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    line = f"""
        --hf-checkpoint {folder} --load {folder} --ref-load {folder}-ref --debug-train-only --distributed-backend gloo
        --actor-num-nodes 1 --actor-num-gpus-per-node {ranks} --num-gpus-per-node {ranks} --num-rollout 2
        --swiglu --num-layers {config.num_hidden_layers} --hidden-size {config.hidden_size} --qk-layernorm
        --ffn-hidden-size {config.intermediate_size} --num-attention-heads {config.num_attention_heads}
        --group-query-attention --num-query-groups {config.num_key_value_heads} --kv-channels {config.head_dim}
        --use-rotary-position-embeddings --rotary-base {config.rope_parameters["rope_theta"]:.0f}
        --disable-bias-linear --normalization RMSNorm --norm-epsilon 1e-6 --vocab-size {config.vocab_size}
        --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
        --no-rope-fusion --no-gradient-accumulation-fusion --no-persist-layer-norm --no-masked-softmax-fusion
        --use-cpu-initialization --data-pad-size-multiplier 4 --lr 1e-3 --lr-decay-style constant --clip-grad 1e9
        --adam-eps 1e-2 --use-kl-loss --kl-loss-coef 0.1 --kl-loss-type low_var_kl --entropy-coef 0.01
        --rollout-temperature 0.7 {flags}
    """
    if getattr(config, "num_experts", 0):
        line += f"""
            --num-experts {config.num_experts} --moe-router-topk 2 --moe-ffn-hidden-size {config.moe_intermediate_size}
            --moe-grouped-gemm --moe-token-dispatcher-type alltoall --expert-tensor-parallel-size 1
        """
    args = parsed(line.split())
    args.bf16, args.params_dtype, args.pipeline_dtype = False, torch.float32, torch.float32  # no flag gives float32
    return args


def samples_of(rows):
    return [_sample(row, index) for index, row in enumerate(rows)]


def _sample(row, index):
    response = len(row.ids) - row.prompt_length
    return Sample(
        index=index,
        group_index=row.group,
        tokens=row.ids.tolist(),
        response_length=response,
        loss_mask=row.mask[row.prompt_length :].int().tolist(),
        reward=row.reward,
        rollout_log_probs=[-6.0] * response,
        multimodal_train_inputs={name: value.clone() for name, value in row.media.items()} or None,
        status=Sample.Status.COMPLETED,
    )


def generated(args):
    """Four groups on images, from slime's rollout code. Also the requests to its engine, and the processor's calls."""
    requests, processor = [], transformers.Qwen3VLProcessor
    vars(args).update(sglang_server_concurrency=4, sglang_dp_size=1, sglang_router_ip="127.0.0.1", sglang_router_port=0)
    vars(args).update(sglang_speculative_algorithm=None, rollout_num_gpus=1, rollout_max_response_len=8)

    async def answer(url, payload, headers=None):
        requests.append(payload)
        tokens = [(-6.0, 7 * len(requests) + place) for place in range(2 + len(requests) % 5)]
        return {"text": "", "meta_info": {"output_token_logprobs": tokens, "finish_reason": {"type": "stop"}}}

    async def roll_out():
        state, samples = sglang_rollout.GenerateState(args), []
        for index in range(16):
            image = Image.new("RGB", (96, 64), (60 * (index // 4), 90, 200))
            prompt = f"<|vision_start|><|image_pad|><|vision_end|>{'What colour is this? ' * 2}"
            sample = Sample(group_index=index // 4, index=index, prompt=prompt, multimodal_inputs={"images": [image]})
            sample.reward = index % 3
            samples.append(await sglang_rollout.generate_and_rm(args, sample, dict(state.sampling_params)))
        return samples

    sglang_rollout.GenerateState._instances.pop(sglang_rollout.GenerateState, None)
    with (
        mock.patch.object(sglang_rollout, "post", answer),
        mock.patch.object(processor, "__call__", autospec=True, side_effect=processor.__call__) as calls,
    ):
        return asyncio.run(roll_out()), requests, calls.call_count


def scheduled(args, samples):
    """What the rollout manager hands the actors."""
    manager = object.__new__(rollout.RolloutManager.__ray_actor_class__)
    manager.args = args
    manager.custom_convert_samples_to_train_data_func = manager.custom_reward_post_process_func = None
    sizes = {"dp_size": args.data_parallel_size, "cp_size": args.context_parallel_size}
    manager.set_train_parallel_config(sizes | {"vpp_size": 1, "microbatch_group_size_per_vp_stage": 1})
    return manager._split_train_data_by_dp(manager._convert_samples_to_train_data(samples))


def _without_fusions():
    """slime passes none of its flags for them on to Bridge's provider."""
    from megatron.bridge import AutoBridge

    def provider_of(*args, stock=AutoBridge.to_megatron_provider, **kwargs):
        provider = stock(*args, **kwargs)
        vars(provider).update({name: False for name in vars(provider) if name.endswith("_fusion")})
        provider.use_cpu_initialization = True
        return provider

    return mock.patch.object(AutoBridge, "to_megatron_provider", provider_of)


def started(rank, args):
    trainer = actor.MegatronTrainRayActor(dist.get_world_size(), rank, "127.0.0.1", 1)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(dist, "init_process_group"))  # the rank has joined
        stack.enter_context(mock.patch("numpy.__version__", "1.26"))
        if HAS_BRIDGE:
            stack.enter_context(_without_fusions())
        trainer.init(args, "actor", with_ref=True)
    return trainer


def _with_a_mask(_, args, kwargs):
    """Given none, NVIDIA's Bridge 0.4 makes a mask of integers and indexes with it. slime's image has a fork."""
    if "vlk_job" not in kwargs:
        return args, kwargs | {"attention_mask": torch.ones_like(kwargs["input_ids"], dtype=torch.bool)}


def update(rank, args, rollouts):
    """Each step's gradients and metrics, and what ran."""
    trainer = started(rank, args)
    watch = Watch(trainer.model[0], trainer.optimizer)
    if hasattr(bare := unwrap_model(trainer.model[0]), "vision_model"):
        bare.register_forward_pre_hook(_with_a_mask, with_kwargs=True)

    def log(_, values, step_key):
        if not any(name.startswith("perf/") for name in values):
            watch.metrics.append(values)

    with (
        mock.patch.object(model.logging_utils, "log", log),
        watch.logging(logging.getLogger("vlkernels")),
    ):
        STORE.reads.clear()
        for number, shards in enumerate(rollouts):
            trainer.train(number, shards)
    return watch.result(objects_read=len(STORE.reads))
