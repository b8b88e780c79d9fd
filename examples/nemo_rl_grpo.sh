#!/usr/bin/env bash
# GRPO on Qwen3-VL-8B with NeMo-RL on 8 GPUs, from a checkout of NeMo-RL that has vlkernels added. See docs/nemo-rl.md.
# Further overrides replace those below, as in: nemo_rl_grpo.sh grpo.max_num_steps=10
set -euo pipefail
uv run --extra mcore vlkernels doctor --host nemo-rl
uv run python -m vlkernels.integrations.nemo_rl examples/run_vlm_grpo.py \
  --config examples/configs/vlm_grpo_3B_megatron.yaml \
  policy.model_name=Qwen/Qwen3-VL-8B-Instruct cluster.gpus_per_node=8 \
  grpo.num_prompts_per_step=8 grpo.num_generations_per_prompt=16 policy.train_global_batch_size=128 \
  ++grpo.deduplicate_multimodal_data=true \
  policy.megatron_cfg.tensor_model_parallel_size=2 policy.megatron_cfg.sequence_parallel=true \
  policy.megatron_cfg.context_parallel_size=2 policy.make_sequence_length_divisible_by=8 \
  policy.sequence_packing.enabled=true policy.megatron_cfg.activation_checkpointing=true \
  policy.megatron_cfg.apply_rope_fusion=false \
  '++policy.megatron_cfg.freeze_config={freeze_language_model:false,freeze_vision_model:true,freeze_vision_projection:true}' \
  "$@"
