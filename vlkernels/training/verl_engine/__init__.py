"""verl's training engines with shared prompts, for verl itself and the trainers that build on it.

Importing this imports neither verl nor torch. `registry.install` is the way in.
"""

_FSDP = "verl.workers.engine.fsdp.transformer_impl"
_MEGATRON = "verl.workers.engine.megatron.transformer_impl"

ENGINE_HOOKS = (
    "verl.workers.engine.base.EngineRegistry.new(model_type, backend, args, kwargs)",
    "verl.workers.engine.utils.prepare_micro_batches",
    "verl.workers.engine.utils.postprocess_batch_func(output_lst, indices, data)",
    f"{_FSDP}.prepare_micro_batches",
    f"{_FSDP}.postprocess_batch_func",
    f"{_FSDP}.apply_monkey_patch",
    f"{_FSDP}.enable_activation_offloading",
    f"{_FSDP}.FSDPEngine._build_module(self)",
    f"{_FSDP}.FSDPEngine._build_fsdp_module(self, module)",
    f"{_FSDP}.FSDPEngine.forward_backward_batch(self, data, loss_function, forward_only)",
    f"{_FSDP}.FSDPEngineWithLMHead.forward_step(self, micro_batch, loss_function, forward_only)",
    "verl.single_controller.base.worker.Worker.execute_func_rank_zero",
    "verl.trainer.ppo.core_algos.POLICY_LOSS_REGISTRY",
    "verl.workers.utils.losses.ppo_loss",
    "verl.utils.seqlen_balancing.log_seqlen_unbalance(seqlen_list, partitions, prefix)",
)
MEGATRON_HOOKS = (
    f"{_MEGATRON}.prepare_micro_batches",
    f"{_MEGATRON}.postprocess_batch_func",
    f"{_MEGATRON}.MegatronEngine._build_tf_config(self)",
    f"{_MEGATRON}.MegatronEngine._maybe_enable_fused_kernels(self)",
    f"{_MEGATRON}.MegatronEngine.forward_backward_batch(self, data, loss_function, forward_only)",
    f"{_MEGATRON}.MegatronEngineWithLMHead.postprocess_micro_batch_func",
    f"{_MEGATRON}.MegatronEngineWithLMHead.forward_step"
    "(self, batch_iter, model, logits_processor_func, postprocess_micro_batch_func)",
)
