"""The model-level API. Transformers is imported on first use."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn

from vlkernels.backends import encoding, logprobs
from vlkernels.backends.protocol import LogprobOptions, ModelBackend
from vlkernels.data.video.video import Video
from vlkernels.distributed.communicator import GroupOrMesh
from vlkernels.generation.options import SamplingOptions
from vlkernels.generation.samples import Samples

if TYPE_CHECKING:
    from transformers import ProcessorMixin

    from vlkernels.generation.shared_prompts import SharedPrompts


AnyModel = TypeVar("AnyModel", bound=nn.Module)


def patch(
    model: AnyModel,
    cp_group: GroupOrMesh | None = None,
    vision_chunk: int | None = None,
    *,
    backend: str | None = None,
    all_to_all: int | None = None,
    offload: bool | None = None,
    keep_logits: bool | None = None,
    tile_mlp: bool | None = None,
    activation_budget: int | str | None = None,
) -> AnyModel:
    """Make this Transformers decoder or vision-language model share prompts, in place, and return it.

    Qwen3-VL, Qwen3, Qwen3.5, Qwen2.5-VL and Qwen2.5 are tuned families. Any other model whose attention is plainly
    causal takes the generic path: `completion_logprobs`, `trajectory_logprobs`, `encode_prompt`, `sample_group` and the
    trainers share its prompts, while `model(**batch)` stays the stock forward. It is compared with that forward on
    first use, and what cannot be exact raises a ValueError with the reason. The rest of this text is about the tuned
    families, but for the arguments `cp_group`, `backend`, `all_to_all`, `offload` and `activation_budget`.

    Patching again changes the options that are given and keeps the others. A refused patch changes nothing.

    It renames no parameter and changes no class, so `save_pretrained` writes the same files, and a copy of the model is
    patched too. PEFT's `modules_to_save` may name any part. Liger-Kernel's patch may come before or after this one.
    Transformers' Hub kernels (`use_kernels`) are turned off, since `train()` would set them over our forwards;
    `unpatch` turns them on again. PEFT may wrap the whole model, or its tower or decoder alone. `torch.compile` takes a
    decoding step as one graph, as on the stock model.

    **Your own code in the model.** A fused kernel stands in for a norm, an MLP or a linear layer only while it has no
    hook, no global hook is set, and its `forward` is its class's own. Otherwise the module itself is called.

    **How a batch is packed**, by `model(**batch)` and `model.model(**batch)`

    - Sequences share work as far as their leading tokens, positions and pixels are equal. A common run shorter than 16
      tokens is not shared, unless it is at least half of what is left of a sequence.
    - Equal clips are found by an XXH3 digest of all their pixels, and then compared exactly. Pixels on a GPU stay
      there: the digest is of a 64-bit checksum of each row. A clip wholly under a zero `attention_mask`, such as a
      collator's dummy image, is encoded but not seen, and gives the tower zero gradients.
    - A flattened row is cut at `cu_seq_lens_q`. Without that, it is cut where text positions jump, if there is no
      `attention_mask` and `position_ids` is 2-D or has 4 rows. Positions that restart in any other way get a warning,
      and the sequences see each other, as in the stock model.
    - A placeholder id that the policy sampled is plain text, where the stock model raises. A whole vision span of
      4 or more placeholders without pixels is refused; `trajectory_logprobs` can score one that the policy sampled.
    - Shared tokens get one dropout mask. Asking for over 8 GiB of logits gets a warning. Without `use_cache=True`,
      the cache's place holds an object that raises when it is used.

    **What takes the stock decoder**, with the chunked tower. Each reason is warned about once, except for decoding from
    a cache with gradients off, as `generate` does.

    - A cache, `use_cache=True`, `inputs_embeds`, `output_hidden_states` or `output_attentions`.
    - An attention mask that is not 2-D or hides a part of a clip, fractional positions, PEFT's `adapter_names`, or an
      argument that vlkernels does not know.
    - Labels predicted from a padding position. With left padding, set each sequence's first real label to -100 too.
    - Attention dropout, NEFTune in training, PEFT's prompt learning and activated LoRA, and code that was overridden
      after the patch, which also takes the stock tower. `completion_logprobs`, `trajectory_logprobs` and
      `sample_group` refuse these.

    **Between forward and backward.** Backward runs some work again: tiles, chunks, and checkpointed layers.

    - After a change of `eval()` or `train()`, the active adapter or its scale, hooks, `requires_grad`, or a number or
      string on a module, it runs the module as it was in forward, and leaves your change in place.
    - It raises if a weight was stepped, loaded, replaced or written through `.data`, or an adapter merged, under any
      budget. For that, each direction reads the weights once more, and backward waits once for the device.
    - It raises if work that it runs again has other pixels or another `forward`, as after `unpatch`.
    - A tower block with checkpointing on runs under its own checkpoint function. A reentrant one is replaced by
      PyTorch's non-reentrant one, since it would hand DDP each gradient once per chunk.

    **Releases of Transformers.** A patched model follows the installed one's stock model. Before 5.18, Qwen3-VL adds
    the balance loss on `output_router_logits=True`, but not on the config's flag. Before 5.17 it ignores
    `num_items_in_batch`, `shift_labels` and `ignore_index`. Before 5.15 its processor refuses a video with a side under
    32 pixels. Qwen2.5-VL's positions for a video differ from release to release; those of 5.27 are the engines'.
    Releases after 5.27 get a warning.

    **What is refused**

    - Transformers before 5.5.
    - `dynamic` and `longrope` rotary scaling, which depend on the padded length; `yarn` is supported.
    - Sliding-window layers, and pixels given to a text model.
    - A `device_map` over several devices, FSDP1 and DeepSpeed ZeRO-3.
    - A model, layer, attention or tower block whose `forward` has been overridden, on the instance or on its class,
      since the packed path would bypass it. So are a replaced `get_rope_index`, `get_video_features` or
      `apply_rotary_pos_emb` and their like, and a custom attention function. Liger-Kernel's are accepted.
    - Backward with `create_graph=True`, and forward-mode differentiation.
    - More than 16,777,216 tokens in a call, or 100,000 frames in a video. Sizes are checked before anything is copied.

    Args:
        model: dense or MoE; bare, or wrapped by PEFT, DDP or FSDP2.
        cp_group: a process group or one-dimensional DeviceMesh to spread each batch over. Its ranks all pass the
            same batch and all get the whole result.
        vision_chunk: patches per tower call, 8,192 by default. A call always takes at least one frame pair.
        backend: as for `attention`; "auto" by default. "torch" also turns the other fused kernels off.
        all_to_all: as for `ring_attention`.
        offload: keep the inputs of checkpointed decoder layers in CPU memory until backward.
        keep_logits: return logits from a call with `labels`: True always, False never. By default they come in
            `eval()` without gradients, up to 8 GiB, with `logits_to_keep`, or if the model has its own `loss_function`.
        tile_mlp: run the decoder's MLPs in tiles of tokens (5,461 for the 8B), and again in backward; on by default.
            That costs no FLOPs under a non-reentrant checkpoint, and otherwise one more MLP forward on a long pack.
            Not tiled are a layer that the budget does not checkpoint, an MLP that is its own FSDP unit or has
            gradient hooks, and all MLPs when router logits are wanted.
        activation_budget: the bytes that a pack may use beyond the weights, on each rank, as a number or as in
            "36GiB"; by default, or with "auto", the device's free memory, less a margin. "off" leaves it all to
            the model's own checkpointing.
    """
    from vlkernels.backends.transformers import patching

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
    from vlkernels.backends.transformers import patching

    patching.unpatch(model)
    return model


def video_prompt(processor: "ProcessorMixin", text: str, video: Video, *, keep_size: bool = False) -> Any:
    """Return what the processor gives for one text and one video. A tuned family's pixels stay uint8 frames.

    Those take a quarter of the memory, and are not copied if their size stays. A patched model expands them on its
    device, a chunk at a time; on a GPU the copy has its own stream. An unpatched model expands them all at once, with
    the same result. A literal `<video>` or `<image>` in the text gets a warning if the model reads it as words.

    Any other processor gives its own output, and resizes the frames itself. It refuses frames that `load_video`'s
    `max_pixels` has shrunk, which it would resize a second time.

    Args:
        processor: any Transformers processor that takes videos.
        text: a chat that has been through the template and holds one video placeholder, or a bare question.
        video: from `load_video`.
        keep_size: only round the frames to whole tokens, and ignore the processor's pixel budget for the clip.
            Otherwise that applies, with a warning if it shrinks frames that were loaded with `max_pixels`.
    """
    from vlkernels.data import chats

    return chats.video_prompt(processor, text, video, keep_size)


def chat_prompt(
    processor: "ProcessorMixin",
    messages: Sequence[Mapping[str, Any]],
    add_generation_prompt: bool = True,
    keep_size: bool = False,
    *,
    tools: Sequence[object] | None = None,
    chat_template_kwargs: Mapping[str, object] | None = None,
) -> Any:
    """Return what the processor gives for one conversation with any number of videos and images.

    With a tuned family's processor the pixels stay uint8. Any other processor, or a tokenizer, gives the output of its
    own `apply_chat_template`, with the videos decoded as by `load_video`. A turn that the template would leave out, as
    for its role, is refused.

    A part may have these keys, which but for `resample_fps` are qwen-vl-utils'. The defaults are the processor's,
    with any frame settings that a checkpoint recorded in it.

    | Key | Meaning |
    |---|---|
    | `fps`, `min_frames`, `max_frames` | Of a file: frames a second, and limits on their number; Qwen's are 2, 4, 768 |
    | `nframes`, `num_frames` | That many frames, in place of a rate. `nframes` and `fps` give whole pairs. |
    | `video_start`, `video_end` | As `load_video`'s `start` and `end` |
    | `fps`, `sample_fps` or `raw_fps` | Of a folder, list or array: its rate, 2 by default. All its frames are taken. |
    | `resample_fps` | Of any video: frames a second to take, as `load_video`'s `sample_fps` |
    | `max_pixels`, `min_pixels` | The area of an image, or of one frame |
    | `total_pixels` | The area of a whole video, where a pair of frames counts once. `min_pixels` wins over it. |
    | `resized_height`, `resized_width` | The size, rounded to whole tokens. It overrides those limits. |

    A processor with a fixed size or with tiles, such as SmolVLM's, keeps its size, and a key that it would not meet is
    refused. A `load_video` result keeps its frames unless a key says otherwise. A key that is None counts as absent. An
    unknown key about frames or sizes is refused. Any other gets a warning, as does a literal `<video>` or `<image>`.

    Args:
        processor: any Transformers processor, or a tokenizer.
        messages: dicts of `role` and `content`, which is a string or a list of parts, such as `{"type": "video",
            "video": "clip.mp4", "fps": 1}`. A video is a `load_video` result or anything that it reads. An image
            is a file in any of those forms, a Pillow image or a uint8 array.
        add_generation_prompt: end with the start of the assistant's turn.
        keep_size: only round the sides to whole tokens, and ignore the processor's pixel budgets.
        tools: JSON schemas or functions, for the chat template.
        chat_template_kwargs: other arguments of the template, such as `enable_thinking`.
    """
    from vlkernels.data import chats

    template = {**(chat_template_kwargs or {}), **({"tools": list(tools)} if tools else {})}
    return chats.chat_prompt(processor, messages, add_generation_prompt, keep_size, template)


def append_turn(
    processor: "ProcessorMixin",
    prompt: Mapping[str, object],
    loss_mask: Tensor | None,
    reply: Tensor | Sequence[int],
    messages: Sequence[Mapping[str, object]] = (),
    *,
    keep_size: bool = False,
    chat_template_kwargs: Mapping[str, object] | None = None,
) -> tuple[dict[str, Any], Tensor]:
    """Extend an episode by the policy's reply and the environment's answer, and its loss mask with it.

    The reply's ids are never tokenised again. The result is a prompt to sample the next reply from, and, with its mask,
    a trajectory for `trajectory_logprobs`. The arguments are left as they are. Uint8 pixels are listed and not copied,
    so all the episodes of one video share its frames; only a patched model takes such a list.

    Args:
        processor: as for `chat_prompt`.
        prompt: one processor output or `chat_prompt`, or the last result of this call.
        loss_mask: the mask that came with that result, or None for the first turn.
        reply: the ids that the policy sampled. If they do not end its turn, the template's ending is added, unmarked.
        messages: the turns of a tool or a user that follow, as for `chat_prompt`, with any images and videos. Without
            them the episode ends with the reply.
        keep_size, chat_template_kwargs: as for `chat_prompt`.

    Returns:
        The longer prompt, and bool [tokens] that is true at each sampled token.
    """
    from vlkernels.data import turns

    return turns.append_turn(processor, prompt, loss_mask, reply, messages, keep_size, chat_template_kwargs or {})


def _backend(model: nn.Module, caller: str) -> ModelBackend:
    from vlkernels.backends.transformers.backend import TransformersBackend

    return TransformersBackend(model, caller)


def encode_prompt(model: nn.Module, prompt: Mapping[str, object]) -> Any:
    """Run a frozen tower now. The result goes wherever a prompt goes, and the tower does not run for it again.

    It holds features on the model's device in place of pixels, and under context parallelism only this rank's part.
    Another model refuses it, even a copy, and so does this one once its tower has changed or is trained. The call that
    uses it must have the same autocast, unless that casts to the weights' own dtype. Under FSDP2 every rank makes the
    call, even for a prompt of text.

    The prompt is returned as it is if there is no tower, or if the tower may not give the same features twice: it is
    trained, applies dropout, or has a custom `forward` or a hook that changes values. A hook that only looks must be
    registered before this call, which watches it. One that changed nothing then is taken to go on so.

    `generate`, the engines and calls that take the stock decoder need the prompt as it was. Each use compares a
    checksum of the tower's weights (under FSDP2, of the rank's shards), so a write through `.data` is seen, and
    resharding or reloading equal weights is no change.

    Args:
        model: a patched model, as the trainer holds it.
        prompt: one processor output, `video_prompt` or `chat_prompt`. It is left as it is.
    """
    return encoding.encode_prompt(_backend(model, "encode_prompt"), prompt)


def shared_prompts(model: nn.Module, prompts: Sequence[Mapping[str, object]]) -> "SharedPrompts":
    """Run the prompts once for a whole on-policy iteration: its sampling, and its update in any number of waves.

        with vlk.shared_prompts(model, prompts) as kept:  # the prompts' only forward pass
            completions = [group.tokens for group in vlk.sample_groups(model, kept)]
            for wave in kept.waves(completions):
                loss(vlk.completion_logprobs(model, kept, wave.completions), wave.indexes).backward()
        # Leaving the block runs their only backward pass. The gradients are complete only now.

    - Prompts that start alike, such as questions on one video, run that start once.
    - A video, or a pack of short prompts, that no wave's backward has reached gets no backward pass. Parameters that
      are left without a gradient get zeros. An exception frees the prompts, and leaves the gradients incomplete.
    - The activation budget covers the prompts' graph, their keys and values, the fp32 gradients of those, and a wave.
    - A call raises if a weight, an adapter, the autocast or what is trained has changed since the block began. So does
      a wave's backward after the block's end, and `torch.autograd.grad`. For a reference, pass the prompts themselves.
    - Zeroing or clipping gradients, or freezing parameters, between a wave's backward and the block's end raises.
    - With dropout, sampling prefills again, and the waves share one mask for each prompt.
    - Under DDP, leaving the block reduces the gradients, unless that is within `no_sync`. Ranks may have any numbers
      of prompts and waves. Under FSDP2 they make equally many calls, as `kept.waves` sees to.
    - It refuses `return_aux_loss`, compiled decoder layers, DDP's `static_graph`, FSDP1 and DeepSpeed.

    Args:
        model: a patched model, as the trainer holds it.
        prompts: as for `completion_logprobs`.
    """
    from vlkernels.generation.shared_prompts import SharedPrompts

    return SharedPrompts(model, prompts)


def completion_logprobs(
    model: nn.Module,
    prompts: "Sequence[Mapping[str, object]] | SharedPrompts",
    completions: Sequence[Sequence[Tensor]],
    temperature: float = 1.0,
    *,
    return_entropy: bool = False,
    return_aux_loss: bool = False,
) -> Any:
    """Compute the log-probability of every completion token, with each prompt run once.

    The head runs on completion tokens only, in chunks, in both directions. A placeholder id in a completion is text. A
    later image, such as a screenshot, needs `trajectory_logprobs` and its pixels: a whole vision span is refused here.

    Args:
        model: a patched model, as the trainer holds it. It is entered once, through its outermost `__call__`.
        prompts: one processor output, `video_prompt` or `chat_prompt` per prompt. Videos, images and text mix
            freely. The pixels may stay on the CPU, and must not change before backward, which reads them again.
            Or the result of `shared_prompts`, and then only the completions run.
        completions: `completions[i]` is a list of 1-D token tensors for prompt i, without padding.
        temperature: divides the logits.
        return_entropy: also return each position's entropy, in the same shape.
        return_aux_loss: also return a MoE's load-balancing loss, as for the unshared batch.

    Returns:
        float32 [all completions, longest], in order, with zeros past each end. It may be edited in place. With either
        flag, a tuple of the log-probs, then the entropy, then the loss.
    """
    from vlkernels.generation.shared_prompts import SharedPrompts

    options = LogprobOptions(temperature, return_entropy, return_aux_loss)
    if isinstance(prompts, SharedPrompts):
        return prompts.completion_logprobs(model, completions, options)
    return logprobs.completion_logprobs(_backend(model, "completion_logprobs"), prompts, completions, options)


def trajectory_logprobs(
    model: nn.Module,
    trajectories: Sequence[Mapping[str, object]],
    loss_masks: Sequence[Tensor],
    temperature: float = 1.0,
    return_entropy: bool = False,
    *,
    return_aux_loss: bool = False,
) -> Any:
    """Compute the log-probability of the marked tokens of trajectories, with each prefix and each image run once.

    Only scored tokens reach the head, and one that several trajectories share does so once.

    If the policy saw only its last few screenshots, pass each turn's context as a trajectory of its own, and mark only
    that turn's action. The turns share tokens up to the first screenshot that they differ in, and every screenshot's
    features.

    A mask of the wrong length is refused. So is one that scores a first token, padding or a placeholder, and an
    `attention_mask` with zeros between its ones. A vision span without pixels is text if the mask scores it, since the
    policy sampled it, and is otherwise refused.

    Args:
        model: a patched model, as the trainer holds it.
        trajectories: one processor output or `chat_prompt` per trajectory, with all its turns. Padding at either end
            is dropped, by `attention_mask`.
        loss_masks: `loss_masks[i]` has a bool, or a 0 or 1, for each token of trajectory i. It is true at each token to
            score, and not at the place before it.
        temperature, return_entropy, return_aux_loss: as for `completion_logprobs`.

    Returns:
        float32 [trajectories, most scored tokens], in order, with zeros past each end. With either flag, a tuple of
        the log-probs, then the entropy, then the loss.
    """
    options = LogprobOptions(temperature, return_entropy, return_aux_loss)
    return logprobs.trajectory_logprobs(_backend(model, "trajectory_logprobs"), trajectories, loss_masks, options)


def sample_groups(
    model: nn.Module,
    prompts: "Sequence[Mapping[str, object]] | SharedPrompts",
    n: int | Sequence[int] = 16,
    max_new_tokens: int | Sequence[int] = 124,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
    stop_tokens: int | Iterable[int] | None = None,
    seed: int | Sequence[int] | None = None,
    cuda_graph: bool = True,
    max_sequences: int = 256,
    memory_budget: int | str = "auto",
) -> list[Samples]:
    """Sample `n` completions of each prompt in one batch, with one prefill and one copy of each prompt's KV.

    - Prompts that start alike, such as questions on one video, prefill and store that start once. On the generic path
      that holds for text; a prompt with media is shared only whole.
    - As many samples run at once as the memory holds, each with room for `max_new_tokens`. One that ends leaves the
      batch, and a waiting one joins. The cache is freed on return.
    - Each sample has its own random numbers, so other prompts, the budget and the ranks change it by rounding alone.
    - The model stays in its mode, so call `model.eval()` first if it has dropout.
    - With a `cp_group` every rank passes the same prompts and gets all results. The ranks share the tower and each
      prefill, and then each decodes its own groups, or its part of a group if there are fewer groups than ranks.
    - With FSDP2 or DDP every rank makes one call, with any number of prompts. FSDP2's weights are gathered once if they
      fit on every rank beside one sample, and otherwise for each token.

    **The CUDA graph.** With more than 8 new tokens, each call captures its decoding step. The first two steps run
    eagerly. The third is both replayed and run, and if logits or states differ in any bit, the call warns and goes on
    eagerly. Tokens are chosen outside the graph, with the same random numbers either way.

    Nothing is captured with `backend="torch"`, which has no decode kernel. Nor is it in these cases, which the
    `vlkernels` logger names at level `INFO`:

    - FSDP2's gathered weights do not fit.
    - A forward hook in the decoder or the head, a global hook or a dispatch mode, which a replay would skip.
    - A model that waits for the device, as experts that run in a Python loop do.
    - Dropout in training mode.

    PyTorch cannot recover from a capture that CUDA itself has refused. That raises, and `cuda_graph=False` avoids it.

    Args:
        model: a patched model, as the trainer holds it. Its generation config supplies nothing but stop tokens.
        prompts: each one processor output, `video_prompt` or `chat_prompt`, or its `encode_prompt`. Or the result of
            `shared_prompts`, which takes the place of the prefill.
        n: the size of every group, or of each.
        max_new_tokens: for all prompts, or for each.
        temperature: divides the logits. 0 takes the likeliest token, and reports log-probs at temperature 1.
        top_k: sample among this many of the likeliest tokens,
        top_p: then among the fewest that make up this much of the probability,
        min_p: and then among those with at least this fraction of the likeliest one's.
        repetition_penalty: first, as in `generate`, makes the tokens of the prompt and of the sample less likely.
        stop_tokens: ids that end a sample; by default the generation config's `eos_token_id`.
        seed: repeats the samples on the same kind of device. A prompt that has one of its own gets the samples of
            `sample_group` with that seed. Without any, PyTorch's global generator is used.
        cuda_graph: on a GPU, replay the decoding step as a CUDA graph where the model allows it.
        max_sequences: the most samples in the batch of one rank.
        memory_budget: for the cache, the batch and FSDP2's gathered weights on each rank, as bytes or as "40GiB".
            "auto" takes what is free beside a prefill, less a margin, and "off" sets no limit.

    Returns:
        For each prompt, `.tokens` and `.logprobs`, n 1-D tensors each, with the stop token; and `.stopped`, False for
        each sample that was cut off. The log-probs are `log_softmax(logits / temperature)`, before the penalty and the
        filters.
    """
    from vlkernels.generation import sampling

    choice = temperature, top_k, top_p, min_p, repetition_penalty, stop_tokens, seed
    options = SamplingOptions(n, max_new_tokens, *choice, cuda_graph, max_sequences, memory_budget)
    return sampling.sample_groups(model, prompts, options)


def sample_group(
    model: nn.Module,
    prompt: "Mapping[str, object] | SharedPrompts",
    n: int = 16,
    max_new_tokens: int = 124,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
    stop_tokens: int | Iterable[int] | None = None,
    seed: int | None = None,
    cuda_graph: bool = True,
    max_sequences: int = 256,
    memory_budget: int | str = "auto",
) -> Samples:
    """Sample `n` completions of one prompt. This is `sample_groups` of `[prompt]`, with the same keywords."""
    from vlkernels.generation import sampling

    choice = temperature, top_k, top_p, min_p, repetition_penalty, stop_tokens, seed
    options = SamplingOptions(n, max_new_tokens, *choice, cuda_graph, max_sequences, memory_budget)
    prompts = prompt if isinstance(prompt, sampling.SharedPrompts) else [prompt]
    return sampling.sample_groups(model, prompts, options, "sample_group")[0]
