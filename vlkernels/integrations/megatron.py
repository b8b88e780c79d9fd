"""The public names for Megatron Core, and the libraries that build on it. Importing this imports none of them."""

from vlkernels.backends.megatron.api import completion_logprobs, encode_prompt, trajectory_logprobs
from vlkernels.backends.megatron.attention import CoreAttention
from vlkernels.backends.megatron.bridge import patch_provider
from vlkernels.backends.megatron.partitioned import partitioned
from vlkernels.backends.megatron.specs import slime_spec, with_core_attention

__all__ = [
    "CoreAttention",
    "completion_logprobs",
    "encode_prompt",
    "partitioned",
    "patch_provider",
    "slime_spec",
    "trajectory_logprobs",
    "with_core_attention",
]
