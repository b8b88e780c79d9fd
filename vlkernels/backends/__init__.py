"""The two model libraries that run a pack: Transformers and Megatron Core."""
