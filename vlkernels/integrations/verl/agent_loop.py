"""verl runs an agent loop for each completion. Those of a group decode its videos and call the processor together.

What they share lives until the group's last loop ends.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextvars import ContextVar
from copy import deepcopy
from functools import cache, wraps
from typing import Any
from weakref import WeakSet, WeakValueDictionary, ref

from omegaconf import open_dict

from vlkernels.integrations.verl.stored_media import StoredMedia
from vlkernels.models import family_of

_IS_STOCK = "vlkernels_is_stock"  # in the config that the agent loops' workers get


class _Group:
    def __init__(self, stores_once: bool) -> None:
        self.stored = StoredMedia() if stores_once else None
        self._results: dict[Hashable, tuple[Any, Any]] = {}

    def once(self, compute: Callable[[], Any], *inputs: Any) -> Any:
        if (key := _frozen(inputs)) not in self._results:
            self._results[key] = compute(), _copied(inputs)  # held, so that the ids in the key stay theirs
        return self._results[key][0]

    async def awaited_once(self, compute: Callable[[], Awaitable[Any]], *inputs: Any) -> Any:
        return _copied(await asyncio.shield(self.once(lambda: asyncio.ensure_future(compute()), *inputs)))


_groups: WeakValueDictionary[str, _Group] = WeakValueDictionary()
_current: ContextVar[Callable[[], _Group | None]] = ContextVar("vlkernels_group", default=lambda: None)
_trainers: WeakSet[Any] = WeakSet()


def install_in_trainer(kind: Any) -> None:
    """Remember the driver's trainer, whose workers start before the agent loops do."""
    stock = kind.__init__

    @wraps(stock)
    def init(trainer: Any, *args: Any, **kwargs: Any) -> None:
        stock(trainer, *args, **kwargs)
        _trainers.add(trainer)

    kind.__init__ = init


def install_in_manager(kind: Any) -> None:
    """Leave the agent loops stock if the actor shares nothing."""
    stock = kind.__init__

    @wraps(stock)
    def init(manager: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        from vlkernels.training.verl_engine.engine import sharing_actor  # which the loops' workers do not need

        actors = filter(None, (getattr(trainer, "actor_rollout_wg", None) for trainer in _trainers))
        if any(workers.execute_func_rank_zero(sharing_actor) is None for workers in actors):
            with open_dict(config := deepcopy(config)):
                config[_IS_STOCK] = True
        stock(manager, config, *args, **kwargs)

    kind.__init__ = init


def install(loop_kind: Any, worker_kind: Any) -> None:
    run, inputs_for = worker_kind._run_agent_loop, worker_kind._compute_multi_modal_inputs
    decode, tokenize = loop_kind.process_multi_modal_info, loop_kind.ct_build_initial_tokens

    @wraps(run)
    async def run_agent_loop(worker: Any, *args: Any, **row: Any) -> Any:
        if "uid" not in row or _IS_STOCK in worker.config or not _has_our_tower(worker.model_config.hf_config):
            return await run(worker, *args, **row)
        # Only the trainer that has sessions has the queue. A sampler of the user's own may clear part of a group.
        stores_once = "session_id" in row and not worker.config.trainer.v1.sampler.custom_sampler.get("path")
        if stores_once:
            _install_in_queue()
        group = _groups.setdefault(row["uid"], _Group(stores_once))
        _current.set(ref(group))  # each loop is a task, with a context of its own that other tasks may inherit
        return await run(worker, *args, **row)

    @wraps(decode)
    async def process_multi_modal_info(loop: Any, messages: Any) -> Any:
        if (group := _current.get()()) is None:
            return await decode(loop, messages)
        return await group.awaited_once(lambda: decode(loop, messages), decode, messages)

    @wraps(tokenize)
    async def build_initial_tokens(
        loop: Any,
        messages: Any,
        tools: Any = None,
        images: Any = None,
        videos: Any = None,
        audios: Any = None,
        mm_inputs_out: dict[str, Any] | None = None,
    ) -> Any:
        inputs = messages, tools, images, videos, audios
        if (group := _current.get()()) is None:
            return await tokenize(loop, *inputs, mm_inputs_out)

        async def compute() -> tuple[list[int], dict[str, Any]]:
            features: dict[str, Any] = {}
            return await tokenize(loop, *inputs, features), features

        options = type(loop), dict(loop.apply_chat_template_kwargs), dict(loop.mm_processor_kwargs or {})
        ids, features = await group.awaited_once(compute, tokenize, inputs, options)
        if mm_inputs_out is not None:
            mm_inputs_out.update(features)
        return ids

    @wraps(inputs_for)
    def compute_multi_modal_inputs(worker: Any, output: Any, input_ids: Any) -> Any:
        """Of this result only `mm_token_type_ids` depends on the text, and verl drops those unread."""
        if (group := _current.get()()) is None:
            return inputs_for(worker, output, input_ids)
        media = output.multi_modal_data, output.mm_processor_kwargs
        return dict(group.once(lambda: inputs_for(worker, output, input_ids), inputs_for, media))

    worker_kind._run_agent_loop, worker_kind._compute_multi_modal_inputs = run_agent_loop, compute_multi_modal_inputs
    loop_kind.process_multi_modal_info, loop_kind.ct_build_initial_tokens = (
        process_multi_modal_info,
        build_initial_tokens,
    )


@cache
def _install_in_queue() -> None:
    import transfer_queue

    stock = transfer_queue.async_kv_batch_put

    @wraps(stock)
    async def put(keys: list[str], partition_id: str, fields: Any = None, *args: Any, **options: Any) -> Any:
        group = _current.get()()
        if args or not (group and group.stored) or fields is None or "multi_modal_inputs" not in fields:
            return await stock(keys, partition_id, fields, *args, **options)
        return await group.stored.put(stock, keys, partition_id, fields, **options)

    transfer_queue.async_kv_batch_put = put


def _has_our_tower(config: Any) -> bool:
    try:
        return family_of(config).tower is not None
    except TypeError:
        return False


def _frozen(value: Any) -> Any:
    """Equal for equal messages and options. Pixels go by their identity."""
    if isinstance(value, Mapping):
        return tuple((name, _frozen(part)) for name, part in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return (type(value), value) if isinstance(value, str | bytes | int | float | None) else id(value)


def _copied(value: Any) -> Any:
    """The containers, since a loop with tools appends to its lists of images."""
    if type(value) is dict:
        return {name: _copied(part) for name, part in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value
