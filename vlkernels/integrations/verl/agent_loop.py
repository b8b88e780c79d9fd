"""verl runs an agent loop for each completion. Those of a group decode its videos and call the processor together.

What they share lives until the group's last loop ends.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from copy import deepcopy
from functools import cache
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, WeakValueDictionary, ref

from omegaconf import DictConfig, open_dict
from tensordict import TensorDict

from vlkernels.frameworks.wrapping import Function, around
from vlkernels.integrations.verl.stored_media import StoredMedia
from vlkernels.models import find_family

if TYPE_CHECKING:
    from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, AgentLoopWorker

_IS_STOCK = "vlkernels_is_stock"  # in the config that the agent loops' workers get


class _Group:
    """What the loops of one group have computed so far."""

    def __init__(self, stores_once: bool) -> None:
        self.stored = StoredMedia() if stores_once else None
        self._results: dict[object, tuple[Any, Any]] = {}

    def once(self, compute: Callable[[], Any], *inputs: object) -> Any:
        if (key := _frozen(inputs)) not in self._results:
            self._results[key] = compute(), _copied(inputs)  # held, so that the ids in the key stay theirs
        return self._results[key][0]

    async def awaited_once(self, compute: Callable[[], Awaitable[Any]], *inputs: object) -> Any:
        task = self.once(lambda: asyncio.ensure_future(compute()), *inputs)
        return _copied(await asyncio.shield(task))  # one loop's cancellation must not reach the others


_groups: WeakValueDictionary[str, _Group] = WeakValueDictionary()
_current: ContextVar[Callable[[], _Group | None]] = ContextVar("vlkernels_group", default=lambda: None)
_trainers: WeakSet[Any] = WeakSet()


def install_in_trainer(trainer_class: type) -> None:
    """Remember the driver's trainer, whose workers start before the agent loops do."""

    @around(trainer_class, "__init__")
    def init(stock: Function, trainer: object, /, *args: object, **kwargs: object) -> None:
        stock(trainer, *args, **kwargs)
        _trainers.add(trainer)


def install_in_manager(manager_class: type) -> None:
    """Leave the agent loops stock if the actor shares nothing."""

    @around(manager_class, "__init__")
    def init(stock: Function, manager: object, /, config: DictConfig, *args: object, **kwargs: object) -> None:
        from vlkernels.training.verl_engine.engine import sharing_actor  # which the loops' workers do not need

        actors = filter(None, (getattr(trainer, "actor_rollout_wg", None) for trainer in _trainers))
        if any(workers.execute_func_rank_zero(sharing_actor) is None for workers in actors):
            with open_dict(config := deepcopy(config)):
                config[_IS_STOCK] = True
        stock(manager, config, *args, **kwargs)


def install(loop_class: type, worker_class: type) -> None:
    @around(worker_class, "_run_agent_loop")
    async def run(stock: Function, worker: "AgentLoopWorker", /, *args: object, **row: Any) -> "AgentLoopOutput":
        family = find_family(worker.model_config.hf_config)
        if "uid" not in row or _IS_STOCK in worker.config or family is None or family.tower is None:
            return await stock(worker, *args, **row)
        # Only the trainer that has sessions has the queue. A sampler of the user's own may clear part of a group.
        stores_once = "session_id" in row and not worker.config.trainer.v1.sampler.custom_sampler.get("path")
        if stores_once:
            _install_in_queue()
        group = _groups.setdefault(row["uid"], _Group(stores_once))
        _current.set(ref(group))  # each loop is a task, with a context of its own that other tasks may inherit
        return await stock(worker, *args, **row)

    @around(loop_class, "process_multi_modal_info")
    async def decode(stock: Function, loop: "AgentLoopBase", messages: object) -> dict[str, Any]:
        if (group := _current.get()()) is None:
            return await stock(loop, messages)
        return await group.awaited_once(lambda: stock(loop, messages), stock, messages)

    @around(loop_class, "ct_build_initial_tokens")
    async def tokenize(
        stock: Function,
        loop: "AgentLoopBase",
        messages: object,
        tools: object = None,
        images: object = None,
        videos: object = None,
        audios: object = None,
        mm_inputs_out: dict[str, object] | None = None,
    ) -> list[int]:
        inputs = messages, tools, images, videos, audios
        if (group := _current.get()()) is None:
            return await stock(loop, *inputs, mm_inputs_out)

        async def compute() -> tuple[list[int], dict[str, object]]:
            features: dict[str, object] = {}
            return await stock(loop, *inputs, features), features

        options = type(loop), dict(loop.apply_chat_template_kwargs), dict(loop.mm_processor_kwargs or {})
        ids, features = await group.awaited_once(compute, stock, inputs, options)
        if mm_inputs_out is not None:
            mm_inputs_out.update(features)
        return ids

    @around(worker_class, "_compute_multi_modal_inputs")
    def process(stock: Function, worker: "AgentLoopWorker", output: "AgentLoopOutput", input_ids: object) -> Any:
        """Share the processor's output. Only its `mm_token_type_ids` depend on the text, and verl drops those."""
        if (group := _current.get()()) is None:
            return stock(worker, output, input_ids)
        media = output.multi_modal_data, output.mm_processor_kwargs
        return dict(group.once(lambda: stock(worker, output, input_ids), stock, media))


@cache
def _install_in_queue() -> None:
    import transfer_queue

    @around(transfer_queue, "async_kv_batch_put")
    async def put(
        stock: Function,
        keys: list[str],
        partition_id: str,
        fields: TensorDict | None = None,
        *args: object,
        **options: object,
    ) -> Any:
        group = _current.get()()
        if args or not (group and group.stored) or fields is None or "multi_modal_inputs" not in fields:
            return await stock(keys, partition_id, fields, *args, **options)
        return await group.stored.put(stock, keys, partition_id, fields, **options)


def _frozen(value: object) -> object:
    """Make a key that is equal for equal messages and options. Pixels go by their identity."""
    if isinstance(value, Mapping):
        return tuple((name, _frozen(part)) for name, part in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return (type(value), value) if isinstance(value, str | bytes | int | float | None) else id(value)


def _copied(value: Any) -> Any:
    """Copy the containers, since a loop with tools appends to its lists of images."""
    if type(value) is dict:
        return {name: _copied(part) for name, part in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value
