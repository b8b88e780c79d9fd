"""In slime's rollout manager: one processor call for a group, and one copy of its pixels in the cluster."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

from vlkernels.integrations.slime.stack import ROLLOUT_HOOKS, SLIME

KEY = "vlkernels"  # in `multimodal_train_inputs`, where slime passes on whatever is no tensor


@dataclass(eq=False)
class SharedPrompt:
    ids: list[int]
    media: Any  # Ray's reference to the processor's output
    group: bytes = field(default_factory=lambda: uuid4().bytes)


_prompts: WeakValueDictionary[tuple[int, str], SharedPrompt] = WeakValueDictionary()  # for as long as a sample lives


def share(args: Any, sample: Any) -> None:
    import ray

    prepare, state_class = _hooks()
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
    return SLIME.check(*ROLLOUT_HOOKS)
