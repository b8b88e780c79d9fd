"""The processors of other models than Qwen3-VL, built small with one token for each byte."""

from functools import cache

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

_TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}IMAGE{% else %}VIDEO{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if thinking %}Hmm.{% endif %}{% endif %}"
)
_TEXT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_STRING_OR_PARTS = "([{'type': 'text', 'text': message.content}] if message.content is string else message.content)"
_SQUARE = {"size": {"height": 16, "width": 16}}


def _tokenizer(*marks, **named):
    """It adds a first token unless it is told not to, as Llama's does."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "<pad>", "<|im_start|>", "<|im_end|>", *marks, *named.values()])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", len(alphabet))])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="<|im_end|>",
        extra_special_tokens=named,
    )


def _template(image, video):
    return _TEMPLATE.replace("IMAGE", image).replace("VIDEO", video)


def text_tokenizer():
    tokenizer = _tokenizer()
    tokenizer.chat_template = _TEXT_TEMPLATE
    return tokenizer


def _smolvlm():
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    return transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(**sizes),
        _tokenizer("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
        transformers.SmolVLMVideoProcessor(num_frames=4, fps=1, **sizes),
        image_seq_len=4,
        chat_template=_template("<image>", "<video>"),
    )


def _internvl():
    marks = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    return transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(**_SQUARE),
        _tokenizer(**marks, video_token="<video>"),
        transformers.InternVLVideoProcessor(do_sample_frames=True, num_frames=3, **_SQUARE),
        image_seq_length=4,
        chat_template=_template("<IMG_CONTEXT>", "<video>"),
    )


def _llava_onevision():
    return transformers.LlavaOnevisionProcessor(
        transformers.LlavaOnevisionImageProcessor(image_grid_pinpoints=[[16, 32], [32, 16], [32, 32]], **_SQUARE),
        _tokenizer("<image>", "<video>"),
        transformers.LlavaOnevisionVideoProcessor(**_SQUARE),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=_template("<image>", "<video>"),
    )


def _glm4v():
    ends = [f"<|{end}_of_{kind}|>" for kind in ("image", "video") for end in ("begin", "end")]
    return transformers.Glm4vProcessor(
        transformers.Glm4vImageProcessor(),
        _tokenizer("<|image|>", "<|video|>", *ends),
        transformers.Glm4vVideoProcessor(),
        chat_template=_template("<|image|>".join(ends[:2]), "<|video|>".join(ends[2:])),
    )


def _qwen2_vl(kind=transformers.Qwen2VLProcessor):
    image, video = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
    return kind(
        transformers.Qwen2VLImageProcessor(),
        _tokenizer("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
        transformers.Qwen2VLVideoProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 768}),
        chat_template=_template(image, video).replace("message.content", _STRING_OR_PARTS),  # as the published one
    )


def _qwen2_5_vl():
    """A tuned family's, whose prompts are still the processor's own."""
    return _qwen2_vl(transformers.Qwen2_5_VLProcessor)


PROCESSORS = {
    build.__name__[1:]: cache(build)
    for build in (_smolvlm, _internvl, _llava_onevision, _glm4v, _qwen2_vl, _qwen2_5_vl)
}
