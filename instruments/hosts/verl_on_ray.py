"""For VERL_USE_EXTERNAL_MODULES: verl's own trainer on a local Ray, with CPU workers and given completions.

`actor_rollout_ref.rollout.name=given` selects those. Each process appends what it does to the file VERL_EVENTS.
"""

import instruments.hosts.verl_environment  # noqa: F401

# isort: split
import json
import os
import zlib
from collections import Counter
from functools import partial, wraps

import ray._private.node
import torch
from wrapt import when_imported

# Even with the dashboard and the usage statistics off, this process would ask the clouds' metadata services.
ray._private.node.Node.start_api_server = lambda *_, **__: None


def record(kind, value=1):
    with open(os.environ["VERL_EVENTS"], "a") as events:
        events.write(json.dumps([kind, value], default=float) + "\n")


def _recording(owner, name, kind, value_of):
    stock = getattr(owner, name)

    @wraps(stock)
    def call(*args, **kwargs):
        record(kind, value_of(*args, **kwargs))
        return stock(*args, **kwargs)

    setattr(owner, name, call)


class NoEngine:
    """In place of the worker's handle on a rollout engine."""

    def __init__(self, **_):
        pass

    async def resume(self, tags):
        pass

    async def update_weights(self, weights, **_):
        list(weights)


@when_imported("verl.workers.rollout.base")
def _adapter(module):
    module._ROLLOUT_REGISTRY["given", "async"] = f"{__name__}.NoEngine"


@when_imported("verl.workers.rollout.llm_server")
def _servers(module):
    from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput

    class NoServer(RolloutReplica):
        async def launch_servers(self):
            self._server_address = f"given{self.replica_rank}"

    asked = Counter()

    async def generate(_, request_id, *, prompt_ids, **__):
        """A prompt's completions depend only on how many it has had."""
        asked[prompt := str(prompt_ids).encode()] += 1
        random = torch.Generator().manual_seed(zlib.crc32(prompt) + asked[prompt])
        tokens = torch.randint(64, 90, (3 + asked[prompt] % 4,), generator=random).tolist()
        steps = dict.fromkeys(("global_steps", "min_global_steps", "max_global_steps"), 0)
        return TokenOutput(token_ids=tokens, log_probs=[-token / 12 for token in tokens], extra_fields=steps)

    RolloutReplicaRegistry.register("given", lambda: NoServer)
    module.LLMServerClient.generate = generate


@when_imported("verl.utils.distributed")
def _gloo(module):
    module.initialize_global_process_group_ray = partial(module.initialize_global_process_group_ray, backend="gloo")


@when_imported("verl.utils.tracking")
def _metrics(module):
    _recording(module.Tracking, "log", "metrics", lambda _, data, **__: data)


@when_imported("qwen_vl_utils")
def _decoding(module):
    _recording(module, "process_vision_info", "decoded", lambda *_, **__: 1)


def _count_videos(name, module):
    _recording(getattr(module, name), "__call__", "processed", lambda *_, videos=None, **__: len(videos or ()))


when_imported("transformers.models.qwen3_vl.processing_qwen3_vl")(partial(_count_videos, "Qwen3VLProcessor"))
when_imported("transformers.models.qwen2_5_vl.processing_qwen2_5_vl")(partial(_count_videos, "Qwen2_5_VLProcessor"))


@when_imported("transformers.modeling_utils")
def _tower(_):
    torch.manual_seed(0)  # for the adapters

    def note(part, inputs):
        if type(part).__name__.endswith("VisionPatchEmbed"):
            record("patches", len(inputs[0]))

    torch.nn.modules.module.register_module_forward_pre_hook(note)


@when_imported("verl.workers.engine_workers")
def _passes(module):
    from verl.utils import tensordict_utils as tu
    from verl.workers.engine import FSDPEngine

    def with_pixels(data, **_):
        return sum("pixel_values_videos" in row for row in tu.get(data, "multi_modal_inputs"))

    _recording(FSDPEngine, "forward_backward_batch", "passes", lambda *_, **__: 1)
    _recording(tu, "make_iterator", "videos received", with_pixels)
