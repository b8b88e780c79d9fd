#!/usr/bin/env bash
# GRPO on Qwen3-VL-8B with ms-swift: 180 frames, 16 completions, LoRA, on 8 GPUs of 80 GB. See docs/ms-swift.md.
# With no --dataset it trains on a few generated clips. Further flags replace those below, as in
#   examples/swift_grpo_180_frames.sh --dataset train.jsonl --external_plugins reward.py --reward_funcs mine
set -euo pipefail
examples="$(cd "$(dirname "$0")" && pwd)"
vlkernels doctor --host swift

flags=("$@")
if [[ ! " $* " =~ \ --(cached[_-])?dataset[\ =] ]]; then
  python "$examples/swift_clips.py" build/swift-clips
  flags=(--dataset build/swift-clips/train.jsonl --reward_funcs direction "${flags[@]}")
fi

export NPROC_PER_NODE=8
export FPS_MAX_FRAMES=180
export VIDEO_MAX_TOKEN_NUM=490 # 501,760 pixels a frame. MAX_PIXELS does nothing to video.
export VLKERNELS_ENABLE=1      # the chunked tower in the colocated vLLM too
export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True

# longest_edge is the pixels of a whole clip, by which vLLM sizes its encoder cache.
megatron rlhf \
  --external_plugins "$(vlkernels plugin-path swift)" "$examples/swift_reward.py" \
  --rlhf_type grpo \
  --model Qwen/Qwen3-VL-8B-Instruct \
  --torch_dtype bfloat16 \
  --tuner_type lora \
  --lora_rank 32 \
  --lora_dropout 0 \
  --tensor_model_parallel_size 2 \
  --sequence_parallel true \
  --context_parallel_size 2 \
  --pipeline_model_parallel_size 1 \
  --recompute_granularity full \
  --recompute_method uniform \
  --recompute_num_layers 1 \
  --vit_attn_impl sdpa \
  --micro_batch_size 1 \
  --global_batch_size 32 \
  --steps_per_generation 4 \
  --num_generations 16 \
  --max_completion_length 124 \
  --max_length 49152 \
  --num_train_epochs 1 \
  --use_vllm true \
  --vllm_mode colocate \
  --vllm_gpu_memory_utilization 0.3 \
  --vllm_tensor_parallel_size 4 \
  --vllm_max_model_len 49152 \
  --vllm_engine_kwargs '{"mm_processor_kwargs":{"videos_kwargs":{"size":{"shortest_edge":4096,"longest_edge":90316800},"cap_pixels_per_frame":true}}}' \
  --sleep_level 2 \
  --offload_model true \
  --offload_optimizer true \
  "${flags[@]}"
