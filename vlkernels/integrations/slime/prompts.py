"""In slime's rollout manager: one processor call for a group, and one copy of its pixels in the cluster."""

from argparse import Namespace
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any
from uuid import uuid4
from weakref import WeakValueDictionary

from vlkernels.frameworks.hooks import SLIME_ROLLOUT_HOOKS
from vlkernels.frameworks.requirements import SLIME

if TYPE_CHECKING:
    from ray import ObjectRef
    from slime.utils.types import Sample

KEY = "vlkernels"  # in `multimodal_train_inputs`, where slime passes on whatever is no tensor


@dataclass(eq=False)
class SharedPrompt:
    ids: list[int]
    media: "ObjectRef"  # to the processor's output
    group: bytes = field(default_factory=lambda: uuid4().bytes)


_prompts: WeakValueDictionary[tuple[int, str], SharedPrompt] = WeakValueDictionary()  # for as long as a sample lives


def share(args: Namespace, sample: "Sample") -> None:
    import ray

    prepare, state_class, _ = _hooks()
    if not args.custom_megatron_init_path:
        raise ValueError(
            "only vlkernels' actors can read a shared prompt; "
            "also pass --custom-megatron-init-path vlkernels.integrations.slime.init"
        )
    is_new = not sample.tokens and sample.multimodal_train_inputs is None
    # An evaluation's samples have no group, and a dump must outlive the object store.
    if not is_new or sample.group_index is None or args.save_debug_rollout_data:
        return
    key = sample.group_index, str(sample.prompt)
    if (prompt := _prompts.get(key)) is None:
        state = state_class(args)
        ids = prepare(sample, state.tokenizer, state.processor)
        if sample.multimodal_train_inputs is None:
            return
        prompt = _prompts[key] = SharedPrompt(list(map(int, ids)), ray.put(sample.multimodal_train_inputs))
    sample.tokens, sample.multimodal_train_inputs = list(prompt.ids), {KEY: prompt}


@cache
def _hooks() -> list[Any]:
    return SLIME.check(*SLIME_ROLLOUT_HOOKS)
