"""Megatron Core, and the stacks that build on it. Importing this imports none of them."""

from vlkernels.integrations.megatron.attention import CoreAttention
from vlkernels.integrations.megatron.bridge import patch_provider
from vlkernels.integrations.megatron.partitioned import partitioned
from vlkernels.integrations.megatron.specs import slime_spec, with_core_attention

__all__ = ["CoreAttention", "partitioned", "patch_provider", "slime_spec", "with_core_attention"]
