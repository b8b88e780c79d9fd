"""A rollout and an update as slime makes them: its own flags, rollout manager and training actor, without Ray."""

# ruff: noqa: E402
import asyncio
import logging
import os
import re
import shlex
import sys
from contextlib import ExitStack
from functools import partial, partialmethod
from pathlib import Path
from unittest import mock

from tests.integrations.trainers.source_hosts import STORE, UNUSED_BY_BRIDGE, need

need("slime", "pybase64", "sglang", "sglang_router", "torch_memory_saver", "zstandard", *UNUSED_BY_BRIDGE)

import httpx
import torch
import torch.distributed as dist
import transformers
from megatron.core.fusions import fused_cross_entropy
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy
from megatron.core.transformer.moe import moe_utils
from megatron.core.utils import unwrap_model
from slime.backends.megatron_utils import actor, model
from slime.ray import rollout
from slime.rollout import sglang_rollout
from slime.utils import arguments, http_utils, reloadable_process_group
from slime.utils.reloadable_process_group import ReloadableProcessGroup
from slime.utils.types import Sample

from instruments.hosts import fla_stand_ins
from tests.integrations.trainers.sglang_server import serving
from tests.integrations.trainers.source_runs import Watch, providers_without_fusions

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


def flags_of(*scripts):
    """The flags in the arrays of some of slime's launch scripts, but for those of its engines and its evaluation."""
    text = "".join((CHECKOUT / script).read_text() for script in scripts)
    arrays = re.findall(r"^(?!SGLANG|EVAL)\w+_ARGS=\((.*?)^\)", text, re.M | re.S)
    return " ".join(shlex.split(re.sub(r"\$\{.*?\}|\$\w+", "1", "".join(arrays)), comments=True))


def parse(folder, ranks, flags, recipe=None):
    """`recipe` has a launch's flags, whose sizes and paths are replaced. The default has every term of a loss."""
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    is_moe = getattr(config, "num_experts", 0)
    recipe = (
        recipe
        or f"""
        --ref-load {folder}-ref --swiglu --group-query-attention --use-rotary-position-embeddings
        --disable-bias-linear --normalization RMSNorm --untie-embeddings-and-output-weights
        {"--add-qkv-bias" if config.model_type.startswith("qwen2") else "--qk-layernorm"}
        --attention-dropout 0 --hidden-dropout 0 --lr 1e-3 --lr-decay-style constant --clip-grad 1e9 --adam-eps 1e-2
        --use-kl-loss --kl-loss-coef 0.1 --kl-loss-type low_var_kl --entropy-coef 0.01 --rollout-temperature 0.7
        {"--moe-grouped-gemm --moe-token-dispatcher-type alltoall --expert-tensor-parallel-size 1" * bool(is_moe)}
    """
    )
    head = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    width = getattr(config, "intermediate_size", None) or config.moe_intermediate_size
    line = f"""
        {recipe} --hf-checkpoint {folder} --load {folder} --debug-train-only --distributed-backend gloo
        --actor-num-nodes 1 --actor-num-gpus-per-node {ranks} --num-gpus-per-node {ranks} --num-rollout 2
        --num-layers {config.num_hidden_layers} --hidden-size {config.hidden_size} --ffn-hidden-size {width}
        --num-attention-heads {config.num_attention_heads} --num-query-groups {config.num_key_value_heads}
        --kv-channels {head} --rotary-base {config.rope_parameters["rope_theta"]:.0f} --vocab-size {config.vocab_size}
        --no-rope-fusion --no-gradient-accumulation-fusion --no-persist-layer-norm --no-masked-softmax-fusion
        --norm-epsilon {config.rms_norm_eps} --use-cpu-initialization --data-pad-size-multiplier 4 {flags}
    """
    if is_moe:
        line += f"""
            --num-experts {config.num_experts} --moe-router-topk 2 --moe-ffn-hidden-size {config.moe_intermediate_size}
            --moe-layer-freq 1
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


def generated(args, media):
    """Four groups from slime's rollout code, on `media(group)`. Also the server, and the processor's calls."""
    vars(args).update(sglang_server_concurrency=16, sglang_dp_size=1, sglang_router_ip="127.0.0.1")
    vars(args).update(sglang_speculative_algorithm=None, rollout_num_gpus=1, rollout_max_response_len=8)

    async def roll_out(state):
        samples = []
        for index in range(16):
            inputs = media(index // 4)
            marks = [f"<|vision_start|><|{kind[:-1]}_pad|><|vision_end|>" for kind in inputs]
            prompt = f"{''.join(marks)}{'What colour is this? ' * 2}"
            samples.append(Sample(group_index=index // 4, index=index, prompt=prompt, multimodal_inputs=inputs))
            samples[-1].reward = index % 3
        async with httpx.AsyncClient(trust_env=False) as client:
            with mock.patch.object(http_utils, "_http_client", client):
                options = [state.sampling_params | {"sampling_seed": sample.index} for sample in samples]
                return await asyncio.gather(*map(partial(sglang_rollout.generate_and_rm, args), samples, options))

    sglang_rollout.GenerateState._instances.pop(sglang_rollout.GenerateState, None)
    state = sglang_rollout.GenerateState(args)
    kind, calls = type(state.processor), []

    def counted(processor, *args, stock=kind.__call__, **kwargs):
        calls.append(processor is state.processor)
        return stock(processor, *args, **kwargs)

    with serving(args.hf_checkpoint) as server, mock.patch.object(kind, "__call__", counted):
        args.sglang_router_port = server.server_port
        return asyncio.run(roll_out(state)), server, sum(calls)


def scheduled(args, samples):
    """What the rollout manager hands the actors."""
    manager = object.__new__(rollout.RolloutManager.__ray_actor_class__)
    manager.args = args
    manager.custom_convert_samples_to_train_data_func = manager.custom_reward_post_process_func = None
    sizes = {"dp_size": args.data_parallel_size, "cp_size": args.context_parallel_size}
    manager.set_train_parallel_config(sizes | {"vpp_size": 1, "microbatch_group_size_per_vp_stage": 1})
    return manager._split_train_data_by_dp(manager._convert_samples_to_train_data(samples))


def started(rank, args):
    if "qwen3.5" in args.hf_checkpoint:
        fla_stand_ins.install()
    trainer = actor.MegatronTrainRayActor(dist.get_world_size(), rank, "127.0.0.1", 1)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(dist, "init_process_group"))  # the rank has joined
        stack.enter_context(mock.patch("numpy.__version__", "1.26"))
        if HAS_BRIDGE:
            stack.enter_context(providers_without_fusions(use_cpu_initialization=True))
        trainer.init(args, "actor", with_ref=args.use_kl_loss)
    return trainer


def _with_a_mask(_, args, kwargs):
    """Given none, NVIDIA's Bridge 0.4 makes a mask of integers and indexes with it. slime's image has a fork."""
    if "vlk_job" not in kwargs:
        return args, kwargs | {"attention_mask": torch.ones_like(kwargs["input_ids"], dtype=torch.bool)}


def _waking_on_gloo():
    """After a sleep, v0.3.0 rebuilds its process groups on NCCL, whatever they had."""
    makers = reloadable_process_group.old_new_group_dict
    stock = makers[os.getpid()]
    on_gloo = {os.getpid(): lambda *args, **kwargs: stock(*args, **kwargs | {"backend": "gloo"})}
    return mock.patch.dict(makers, on_gloo if HAS_BRIDGE else {})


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
        _waking_on_gloo(),
    ):
        STORE.reads.clear()
        for number, shards in enumerate(rollouts):
            trainer.train(number, shards)
    return watch.result(objects_read=len(STORE.reads))
