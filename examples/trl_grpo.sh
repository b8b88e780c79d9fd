#!/usr/bin/env bash
# GRPO on 180-frame clips with LoRA, FSDP2 and context parallelism: examples/trl_grpo.sh MODEL DATASET [FLAG...]
# DATASET is a folder of clips with a metadata.jsonl of file_name, prompt and solution. Later flags win.
# Each step has two prompts for every four GPUs. Add --use_vllm --vllm_max_model_length 49152 to sample with vLLM.
set -euo pipefail
exec torchrun --nproc-per-node "${GPUS:-8}" --master-addr 127.0.0.1 --master-port "${MASTER_PORT:-29500}" \
  -m vlkernels.integrations.trl \
  --model_name_or_path "${1:?name a model}" --dataset_name "${2:?name a dataset}" --output_dir output \
  --reward_funcs vlkernels.integrations.rewards.answer_reward \
  --num_generations 16 --max_completion_length 124 --learning_rate 1e-5 \
  --per_device_train_batch_size 1 --gradient_accumulation_steps 8 \
  --dtype bfloat16 --fsdp --cp_size 4 --frames 180 --max_pixels 501760 \
  --use_peft --lora_r 32 --lora_dropout 0 --freeze_tower \
  --lora_target_modules q_proj k_proj v_proj o_proj gate_proj up_proj down_proj \
  "${@:3}"
