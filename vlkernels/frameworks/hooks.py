"""The functions and classes that each adapter replaces or calls in its framework, as `Framework.require` takes them."""

_TRL_TRAINER = "trl.trainer.grpo_trainer.GRPOTrainer"
TRL_HOOKS = (
    f"{_TRL_TRAINER}._generate_and_score_completions(self, inputs)",
    f"{_TRL_TRAINER}._generate(self, prompts)",
    f"{_TRL_TRAINER}._tokenize_prompts(self, prompts)",
    f"{_TRL_TRAINER}._generate_single_turn"
    "(self, prompt_ids, images, multimodal_fields, num_generations, has_tool_images)",
    f"{_TRL_TRAINER}._calculate_rewards(self, inputs, prompts, completions, completion_ids_list)",
    f"{_TRL_TRAINER}._tool_call_loop"
    "(self, prompts, prompt_ids, completion_ids, completions, logprobs, sampling_mask, images, multimodal_fields)",
    f"{_TRL_TRAINER}._get_tool_suffix_ids(self, tool_messages)",
    f"{_TRL_TRAINER}._log_completion_extra(self, column, values)",
    f"{_TRL_TRAINER}._prepare_inputs(self, generation_batch)",
    f"{_TRL_TRAINER}.compute_loss",
    f"{_TRL_TRAINER}._compute_loss(self, model, inputs)",
    f"{_TRL_TRAINER}._get_per_token_logps_and_entropies",
    f"{_TRL_TRAINER}.get_high_entropy_mask(self, entropies, mask, threshold)",
    "trl.trainer.grpo_trainer.add_fused_lm_head",
    "trl.trainer.grpo_trainer.get_chat_template_end_of_turn_token_id",
)

# verl's training engines, which Trinity-RFT runs too.
_FSDP = "verl.workers.engine.fsdp.transformer_impl"
_MEGATRON = "verl.workers.engine.megatron.transformer_impl"
VERL_ENGINE_HOOKS = (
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
VERL_MEGATRON_HOOKS = (
    f"{_MEGATRON}.prepare_micro_batches",
    f"{_MEGATRON}.postprocess_batch_func",
    f"{_MEGATRON}.MegatronEngine._build_tf_config(self)",
    f"{_MEGATRON}.MegatronEngine._maybe_enable_fused_kernels(self)",
    f"{_MEGATRON}.MegatronEngine.forward_backward_batch(self, data, loss_function, forward_only)",
    f"{_MEGATRON}.MegatronEngineWithLMHead.postprocess_micro_batch_func",
    f"{_MEGATRON}.MegatronEngineWithLMHead.forward_step"
    "(self, batch_iter, model, logits_processor_func, postprocess_micro_batch_func)",
)

# Each of verl's processes imports only some of these modules, so the hooks are listed by module.
VERL_ENGINES = "verl.workers.engine"
VERL_WORKERS = "verl.workers.engine_workers"
VERL_TRAINER = "verl.trainer.ppo.v1.trainer_base"
VERL_LEGACY_TRAINER = "verl.trainer.ppo.ray_trainer"
VERL_AGENT_LOOP = "verl.experimental.agent_loop.agent_loop"
VERL_LAUNCHER = "verl.trainer.constants_ppo"
VERL_HOOKS = {
    VERL_ENGINES: (
        *VERL_ENGINE_HOOKS,
        f"{VERL_ENGINES}.base.BaseEngine.train_batch(self, data, loss_function)",
        f"{VERL_ENGINES}.base.BaseEngine.infer_batch(self, data, loss_function)",
        "verl.workers.utils.padding.response_from_nested(tensor, response_mask)",
    ),
    VERL_WORKERS: (f"{VERL_WORKERS}.ActorRolloutRefWorker",),
    VERL_TRAINER: (
        f"{VERL_TRAINER}.PPOTrainer._balance_batch",
        f"{VERL_TRAINER}.PPOTrainer._compute_old_log_prob(self, batch, metrics)",
        f"{VERL_TRAINER}.PPOTrainer._compute_advantage(self, batch, metrics)",
        f"{VERL_TRAINER}.PPOTrainer._update_actor(self, batch, metrics)",
        "transfer_queue.async_kv_batch_put",
        "transfer_queue.kv_batch_get",
        "transfer_queue.kv_batch_put",
    ),
    VERL_LEGACY_TRAINER: (f"{VERL_LEGACY_TRAINER}.RayPPOTrainer._balance_batch",),
    VERL_AGENT_LOOP: (
        f"{VERL_AGENT_LOOP}.AgentLoopBase.process_multi_modal_info(self, messages)",
        f"{VERL_AGENT_LOOP}.AgentLoopBase.ct_build_initial_tokens"
        "(self, messages, tools, images, videos, audios, mm_inputs_out)",
        f"{VERL_AGENT_LOOP}.AgentLoopManager",
        f"{VERL_AGENT_LOOP}.AgentLoopWorker._run_agent_loop",
        f"{VERL_AGENT_LOOP}.AgentLoopWorker._compute_multi_modal_inputs(self, output, input_ids)",
    ),
    VERL_LAUNCHER: (f"{VERL_LAUNCHER}.get_ppo_ray_runtime_env",),
}

TRINITY_TRAINER = "trinity.trainer.verl.trainer"
TRINITY_HOOKS = (
    f"{TRINITY_TRAINER}.VERLTrainer._balance_batch(self, batch, metrics)",
    f"{TRINITY_TRAINER}.TrinityActorRolloutRefWorker.init_model",
    "trinity.trainer.verl.monkey_patch.apply_monkey_patch",
    "trinity.trainer.verl.losses.build_trinity_loss(algo_config)",
)

_SWIFT_GRPO = "swift.megatron.trainers.grpo_trainer"
_SWIFT_METHODS = (
    *("_aggregated_metrics", "_collate_teacher_opsd_batch", "_generate_and_score_completions", "_generate_completions"),
    *("_maybe_compute_logps", "_replace_data_iterator", "_rollout", "_rollout_requests", "_template_context"),
    *("forward_step", "loss_func", "null_ref_context", "samples2requests"),
)
SWIFT_TRAINER_HOOKS = (
    *(f"{_SWIFT_GRPO}.MegatronGRPOTrainer.{name}" for name in _SWIFT_METHODS),
    f"{_SWIFT_GRPO}.collate_to_grpo_micro_batch",
    f"{_SWIFT_GRPO}.encode_sample",
    "swift.megatron.utils.forward_step_helper",
    "swift.rl_core.data.GRPOBatch",
    "swift.rlhf_trainers.utils.build_rollout_logps",
)
_SWIFT_RLHF = "swift.rlhf_trainers.grpo_trainer"
_SWIFT_RLHF_METHODS = (
    "_generate_and_score_completions(self, inputs)",
    "_get_per_token_logps_and_entropies(self, model, model_inputs, grpo_batch, compute_entropy, origin_data)",
    "_prepare_batch_inputs(self, samples)",
    "_prepare_inputs(self, inputs)",
    "_rollout(self, samples, request_config, is_global_inputs)",
    *("_collate_teacher_opsd_batch", "_fix_gradient_checkpointing", "null_ref_context", "samples2requests"),
    "resample_encode_failed_inputs",
)
SWIFT_RLHF_HOOKS = (
    *(f"{_SWIFT_RLHF}.GRPOTrainer.{name}" for name in _SWIFT_RLHF_METHODS),
    *(f"{_SWIFT_RLHF}.{name}" for name in ("collate_to_grpo_micro_batch", "encode_sample", "gather", "gather_object")),
    "swift.template.Template.pre_forward_hook",
    "swift.trainers.TrainerFactory.TRAINER_MAPPING",
)
MCORE_BRIDGE_USES_DELTA_NET = "mcore_bridge.model.mm_gpts.qwen3_5_gdn.use_mcore_gdn"  # Megatron's, or Transformers'
SWIFT_VIDEO_HOOKS = (
    "swift.template.templates.qwen.Qwen3VLTemplate.replace_tag",
    "swift.template.templates.qwen.Qwen2_5VLTemplate.replace_tag",
    "swift.template.load_file",
    "swift.infer_engine.infer_engine.InferEngine._batch_encode",
)

_SLIME = "slime.backends.megatron_utils"
SLIME_ACTOR_HOOKS = (
    f"{_SLIME}.actor.process_rollout_data(args, rollout_data_ref, dp_rank, dp_size)",
    f"{_SLIME}.actor.get_log_probs_and_entropy",
    f"{_SLIME}.actor.forward_only",
    f"{_SLIME}.cp_utils.slice_log_prob_with_cp",
    f"{_SLIME}.data.DataIterator(rollout_data, micro_batch_indices)",
    f"{_SLIME}.loss.get_log_probs_and_entropy",
    f"{_SLIME}.model.get_batch",
    f"{_SLIME}.model.get_model",
    f"{_SLIME}.model.loss_function(args, batch, num_microbatches, step_global_batch_size, logits)",
    f"{_SLIME}.model_provider._get_model_provider_func(args, role)",
)
SLIME_VISION_MODEL = "slime_plugins.models.qwen3_5_vl.Qwen3_5VLModel"
SLIME_DELTA_NET_LAYER = "slime_plugins.models.qwen3_5.Attention"
SLIME_ROLLOUT_HOOKS = (
    "slime.rollout.sglang_rollout._prepare_prompt_ids(sample, tokenizer, processor)",
    "slime.rollout.sglang_rollout.GenerateState",
    "slime.rollout.sglang_rollout.post",
)

# The environment of NeMo-RL's driver has no Megatron, so the driver and the workers each check their own.
NEMO_RL_DRIVER_HOOKS = (
    "nemo_rl.models.policy.lm_policy.Policy._shard_for_train(self, data, batch_size)",
    "nemo_rl.models.policy.lm_policy.Policy._shard_for_logprob(self, data)",
    "nemo_rl.data.multimodal_utils.PackedTensor.slice",
    "nemo_rl.distributed.ray_actor_environment_registry.ACTOR_ENVIRONMENT_REGISTRY",
    "nemo_rl.algorithms.grpo.setup(master_config, tokenizer, dataset, val_dataset, processor, policy_factory)",
)
NEMO_RL_WORKER = "nemo_rl.models.policy.workers.megatron_policy_worker"
NEMO_RL_WORKER_HOOKS = (
    f"{NEMO_RL_WORKER}.MegatronPolicyWorkerImpl",
    f"{NEMO_RL_WORKER}.get_microbatch_iterator",
    f"{NEMO_RL_WORKER}.megatron_forward_backward",
    f"{NEMO_RL_WORKER}.setup_model_and_optimizer",
    "nemo_rl.models.megatron.train.forward_with_post_processing_fn",
    "nemo_rl.models.megatron.train.LossPostProcessor",
)
NEMO_RL_QUANT_WORKER = "nemo_rl.modelopt.models.policy.workers.megatron_quant_policy_worker.MegatronQuantPolicyWorker"
