"""The model-level API. Transformers is imported on first use."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)


def patch(
    model: Model,
    cp_group: Any = None,
    vision_chunk: int | None = None,
    *,
    backend: str | None = None,
    all_to_all: int | None = None,
    offload: bool | None = None,
    keep_logits: bool | None = None,
) -> Model:
    """Make this Transformers Qwen3-VL run batches as packs, in place, and return it.

    Patching again changes the options that are given and keeps the others. A refused patch changes nothing.

    Args:
        model: dense or MoE; bare, or wrapped by PEFT, DDP or FSDP2.
        cp_group: a process group or one-dimensional DeviceMesh to spread each batch over. Its ranks all pass the
            same batch and all get the whole result.
        vision_chunk: patches per tower call, 8,192 by default. A call always takes at least one frame pair.
        backend: as for `attention`; "auto" by default.
        all_to_all: as for `ring_attention`.
        offload: keep the inputs of checkpointed decoder layers in host memory until backward.
        keep_logits: return logits even from a call with `labels`, which otherwise gives only the loss.
    """
    from vlkernels.integrations.hf import patching

    patching.patch(
        model,
        cp_group,
        vision_chunk=vision_chunk,
        backend=backend,
        all_to_all=all_to_all,
        offload=offload,
        keep_logits=keep_logits,
    )
    return model


def unpatch(model: Model) -> Model:
    """Give the model its stock behaviour back, in place, and return it. Harmless if it is not patched."""
    from vlkernels.integrations.hf import patching

    patching.unpatch(model)
    return model


def completion_logprobs(
    model: nn.Module,
    prompts: Sequence[Mapping[str, Any]],
    completions: Sequence[Sequence[Tensor]],
    temperature: float = 1.0,
    *,
    return_entropy: bool = False,
    return_aux_loss: bool = False,
) -> Any:
    """The log-probability of every completion token, with each prompt run once.

    Args:
        model: a patched model, as the trainer holds it.
        prompts: one processor output per prompt. Its tensors may stay on the host.
        completions: `completions[i]` is a list of 1-D token tensors for prompt i, without padding.
        temperature: divides the logits.
        return_entropy: also return each position's entropy, in the same shape.
        return_aux_loss: also return a MoE's load-balancing loss, as for the unshared batch.

    Returns:
        float32 [all completions, longest], in order, with zeros past each end. With either flag, a tuple of the
        log-probs, then the entropy, then the loss.
    """
    from vlkernels.integrations.hf import logprobs

    return logprobs.completion_logprobs(model, prompts, completions, temperature, return_entropy, return_aux_loss)
