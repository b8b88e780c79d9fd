"""The model-level API. Transformers is imported on first use."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from vlkernels.samples import Samples
from vlkernels.video.video import Video

AnyModel = TypeVar("AnyModel", bound=nn.Module)


def patch(
    model: AnyModel,
    cp_group: Any = None,
    vision_chunk: int | None = None,
    *,
    backend: str | None = None,
    all_to_all: int | None = None,
    offload: bool | None = None,
    keep_logits: bool | None = None,
    tile_mlp: bool | None = None,
    activation_budget: int | str | None = None,
) -> AnyModel:
    """Make this Transformers Qwen3-VL or Qwen3 run batches as packs, in place, and return it.

    Patching again changes the options that are given and keeps the others. A refused patch changes nothing.

    Args:
        model: dense or MoE; bare, or wrapped by PEFT, DDP or FSDP2.
        cp_group: a process group or one-dimensional DeviceMesh to spread each batch over. Its ranks all pass the
            same batch and all get the whole result.
        vision_chunk: patches per tower call, 8,192 by default. A call always takes at least one frame pair.
        backend: as for `attention`; "auto" by default. "torch" also turns the other fused kernels off.
        all_to_all: as for `ring_attention`.
        offload: keep the inputs of checkpointed decoder layers in CPU memory until backward.
        keep_logits: return logits from a call with `labels`: always, never, or by default only in evaluation.
        tile_mlp: run the decoder's MLPs a tile of tokens at a time on long packs; on by default.
        activation_budget: the bytes that a pack may use beyond the weights, on each rank, as a number or as in
            "36GiB"; by default, or with "auto", the device's free memory, less a margin. "off" leaves it all to
            the model's own checkpointing.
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
        tile_mlp=tile_mlp,
        activation_budget=activation_budget,
    )
    return model


def unpatch(model: AnyModel) -> AnyModel:
    """Give the model its stock behaviour back, in place, and return it. Harmless if it is not patched."""
    from vlkernels.integrations.hf import patching

    patching.unpatch(model)
    return model


def video_prompt(processor: Any, text: str, video: Video, *, keep_size: bool = False) -> Any:
    """What the processor gives for one text and one video, with the pixels left as uint8 frames.

    They take a quarter of the memory, and a patched model expands them on its device, a chunk at a time.

    Args:
        processor: a Qwen3VLProcessor.
        text: a chat that has been through the template and holds one video placeholder, or a bare question.
        video: from `load_video`.
        keep_size: only round the frames to multiples of 32, and ignore the processor's pixel budget for the clip.
    """
    from vlkernels.integrations.hf import prompts

    return prompts.video_prompt(processor, text, video, keep_size)


def chat_prompt(
    processor: Any, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True, keep_size: bool = False
) -> Any:
    """What the processor gives for one conversation with any number of videos and images, with the pixels left uint8.

    Args:
        processor: a Qwen3VLProcessor.
        messages: dicts of `role` and `content`, which is a string or a list of parts, such as `{"type": "video",
            "video": "clip.mp4", "fps": 1}`. A video is a `load_video` result or anything that it reads, with
            qwen-vl-utils' keys: `fps`, `nframes`, `max_pixels`, `video_start`, `video_end` and others. An image is a
            file in any of those forms, a Pillow image or a uint8 array.
        add_generation_prompt: end with the start of the assistant's turn.
        keep_size: only round the sides to multiples of 32, and ignore the processor's pixel budgets.
    """
    from vlkernels.integrations.hf import chats

    return chats.chat_prompt(processor, messages, add_generation_prompt, keep_size)


def encode_prompt(model: nn.Module, prompt: Mapping[str, Any]) -> Any:
    """Run a frozen tower now. The result goes wherever a prompt goes, and the tower does not run for it again.

    It holds features on the model's device in place of pixels, and under context parallelism only this rank's part.
    Another model refuses it, and so does this one once its tower has changed or is trained. With a trained tower or
    none, the prompt is returned as it is. Under FSDP2 every rank makes the call, as for any forward.

    Args:
        model: a patched model, as the trainer holds it.
        prompt: one processor output, `video_prompt` or `chat_prompt`. It is left as it is.
    """
    from vlkernels.integrations.hf import encoding

    return encoding.encode_prompt(model, prompt)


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
        prompts: one processor output, `video_prompt` or `chat_prompt` per prompt. Its tensors may stay on the CPU.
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


def trajectory_logprobs(
    model: nn.Module,
    trajectories: Sequence[Mapping[str, Any]],
    loss_masks: Sequence[Tensor],
    temperature: float = 1.0,
    return_entropy: bool = False,
    *,
    return_aux_loss: bool = False,
) -> Any:
    """The log-probability of the marked tokens of whole trajectories, with each prefix and each image run once.

    Args:
        model: a patched model, as the trainer holds it.
        trajectories: one processor output or `chat_prompt` per trajectory, with all its turns.
        loss_masks: `loss_masks[i]` is a 1-D bool tensor over trajectory i's tokens, True at each token to score.
        temperature, return_entropy, return_aux_loss: as for `completion_logprobs`.

    Returns:
        float32 [trajectories, most scored tokens], in order, with zeros past each end. With either flag, a tuple of
        the log-probs, then the entropy, then the loss.
    """
    from vlkernels.integrations.hf import logprobs

    return logprobs.trajectory_logprobs(model, trajectories, loss_masks, temperature, return_entropy, return_aux_loss)


def sample_group(
    model: nn.Module,
    prompt: Mapping[str, Any],
    n: int = 16,
    max_new_tokens: int = 124,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop_tokens: int | Iterable[int] | None = None,
    seed: int | None = None,
    cuda_graph: bool = True,
) -> Samples:
    """Sample `n` completions of one prompt, with one tower pass, one prefill and one copy of the prompt's KV.

    Args:
        model: a patched model, as the trainer holds it. Its generation config supplies nothing but stop tokens.
        prompt: one processor output, `video_prompt` or `chat_prompt`.
        temperature: divides the logits. 0 takes the likeliest token, and reports log-probs at temperature 1.
        top_k: sample among this many of the likeliest tokens.
        top_p: and then among the fewest that make up this much of the probability.
        stop_tokens: ids that end a sample; by default the generation config's `eos_token_id`.
        seed: makes the call repeatable and leaves PyTorch's global generator alone, which is used without it.
        cuda_graph: on a GPU, replay the decoding step as a CUDA graph where the model allows it.

    Returns:
        `.tokens` and `.logprobs`, n 1-D tensors each, with the stop token; and `.stopped`, False for each sample that
        was cut off. The log-probs are `log_softmax(logits / temperature)`, before top-k and top-p.
    """
    from vlkernels.integrations.hf import sampling

    options = sampling.SamplingOptions(n, max_new_tokens, temperature, top_k, top_p, stop_tokens, seed, cuda_graph)
    return sampling.sample_group(model, prompt, options)
