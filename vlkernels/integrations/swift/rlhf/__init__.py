"""`swift rlhf --rlhf_type grpo`: ms-swift's GRPO trainer for Transformers models."""
