"""`patch` and `unpatch`: finding the model, checking that it can be served, and replacing its forwards."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import transformers
from packaging.version import Version
from torch import nn

from vlkernels.distributed.all_to_all import check_ulysses_size
from vlkernels.distributed.communicator import Communicator
from vlkernels.integrations.hf.replacement import Replacement, Settings, settings_of
from vlkernels.integrations.hf.wrappers import check_wrappers
from vlkernels.limits import whole_number
from vlkernels.ops.choice import check_backend_name

OLDEST_TRANSFORMERS, NEWEST_TESTED_TRANSFORMERS = (5, 17), (5, 27)
_HOSTS = ("Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration")
_ROUTERS = ("Qwen3VLMoeTextTopKRouter",)


def patch(model: nn.Module, cp_group: Any, **options: Any) -> None:
    release = check_transformers()
    host = find_host(model)
    settings = settings_of(host) or Settings()
    changes = _checked_options(host, settings, cp_group, options)
    replacements = []
    if settings_of(host) is None:
        _check_model(host)
        replacements = [Replacement(module, function, settings) for module, function in _seams(host)]
        if release > NEWEST_TESTED_TRANSFORMERS:
            settings.warn_once(
                f"transformers {transformers.__version__} is newer than 5.27, the newest that was tested; "
                "run `vlkernels demo` to compare it with the stock model"
            )

    # Nothing below can fail, so a refused patch has changed nothing.
    vars(settings).update(changes)
    for replacement in replacements:
        replacement.install()
    for module in host.modules():  # a part that PEFT has copied since the first patch has a copy of the settings
        if isinstance(forward := vars(module).get("forward"), Replacement) and forward.settings.active:
            forward.settings = settings
    reclaim_forward(host, settings)
    host._vlkernels = settings


def patch_tower(visual: nn.Module, settings: Settings) -> None:
    """For a host that builds Transformers' tower inside a model of its own."""
    for module, function in _tower_seams(visual):
        Replacement(module, function, settings).install()


def check_transformers() -> tuple[int, ...]:
    """The installed release, as (major, minor)."""
    release = Version(transformers.__version__).release[:2]
    if release < OLDEST_TRANSFORMERS:
        raise ValueError(
            f"vlkernels needs transformers 5.17 or later, but {transformers.__version__} is installed; "
            "run pip install -U transformers"
        )
    return release


def unpatch(model: nn.Module) -> None:
    host = find_host(model)
    if (settings := settings_of(host)) is None:
        return
    settings.active = False  # a forward that was wrapped since cannot be taken out, but now passes calls through
    for module in host.modules():
        if isinstance(forward := vars(module).get("forward"), Replacement):
            forward.remove()
    del host._vlkernels


def find_host(model: Any) -> Any:
    """The Qwen3-VL inside whatever wraps it."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    hosts = [module for module in modules if _is_a(module, _HOSTS)]
    if len(hosts) != 1:
        found = f", which holds {len(hosts)}" if hosts else ""
        raise TypeError(
            f"expected one Transformers {' or '.join(_HOSTS)}, bare or wrapped by PEFT, DDP or FSDP2; "
            f"got {type(model).__name__}{found}"
        )
    return hosts[0]


def _checked_options(host: Any, settings: Settings, cp_group: Any, options: dict[str, Any]) -> dict[str, Any]:
    changes = {name: value for name, value in options.items() if value is not None}
    if "vision_chunk" in changes:
        changes["vision_chunk"] = whole_number(changes["vision_chunk"], "vision_chunk", least=1)
    check_backend_name(changes.get("backend", "auto"))
    if cp_group is not None:
        comm = Communicator(cp_group)
        changes["comm"] = comm if comm.size > 1 else None
    merged = vars(settings) | changes
    if merged["all_to_all"] is not None:
        text = host.config.text_config
        ranks = merged["comm"].size if merged["comm"] else 1
        check_ulysses_size(merged["all_to_all"], ranks, text.num_attention_heads, text.num_key_value_heads)
    return changes


def _check_model(host: Any) -> None:
    check_wrappers(host)
    rope = host.config.text_config.rope_parameters["rope_type"]
    if "dynamic" in rope or rope == "longrope":
        raise ValueError(
            f"rope_type {rope!r} changes with the length of the padded batch, so a pack cannot match it; "
            "use 'default' or 'yarn'"
        )


def _seams(host: Any) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    from vlkernels.integrations.hf import decoder, forward, routers  # these need a supported transformers

    texts = _copies([host.model.language_model])
    layers = _unwrapped([layer for text in texts for layer in text.layers], "self_attn")
    for module, function in [
        (host, forward.causal_lm_forward),
        (host.model, forward.base_model_forward),
        *((text, decoder.decoder_forward) for text in texts),
        *((layer, decoder.layer_forward) for layer in layers),
        *((attention, decoder.attention_forward) for attention in _copies(layer.self_attn for layer in layers)),
        *_tower_seams(host.model.visual),
    ]:
        _check_forward_is_stock(module)
        yield module, function
    yield from ((module, routers.router_forward) for module in host.modules() if _is_a(module, _ROUTERS))


def _tower_seams(visual: Any) -> list[tuple[nn.Module, Callable[..., Any]]]:
    from vlkernels.integrations.hf import tower, vision_block

    towers = _copies([visual])
    blocks = _unwrapped([block for copy in towers for block in copy.blocks], "attn")
    return [
        *((copy, tower.tower_forward) for copy in towers),
        *((embed, vision_block.patch_embed_forward) for embed in _copies(copy.patch_embed for copy in towers)),
        *((block, vision_block.block_forward) for block in blocks),
        *((attention, vision_block.attention_forward) for attention in _copies(block.attn for block in blocks)),
    ]


def _copies(modules: Iterable[Any]) -> list[Any]:
    """Each module or, where PEFT saves it whole, the original and every adapter's copy."""
    found = []
    for module in modules:
        saved = "modules_to_save" in module._modules
        found += _copies([module.original_module, *module.modules_to_save.values()]) if saved else [module]
    return found


def _unwrapped(layers: Iterable[nn.Module], child: str) -> list[Any]:
    """The layers themselves, inside any wrapper for checkpointing or compilation."""
    return [next(module for module in copy.modules() if child in module._modules) for copy in _copies(layers)]


def _is_a(module: nn.Module, class_names: tuple[str, ...]) -> bool:
    return any(base.__name__ in class_names for base in type(module).__mro__)


def reclaim_forward(host: Any, settings: Settings) -> None:
    """Liger-Kernel, if applied after the patch, replaces the model's forward without calling the earlier one."""
    from vlkernels.integrations.hf.forward import causal_lm_forward

    if str(getattr(vars(host).get("forward"), "__module__", "")).startswith("liger_kernel."):
        Replacement(host, causal_lm_forward, settings).install()


def _check_forward_is_stock(module: nn.Module) -> None:
    """The packed path does not call the forward that it replaces, so anything added to that one would be lost."""
    own = vars(module).get("forward")
    if isinstance(own, Replacement) or hasattr(module, "_hf_hook"):  # the hook only moves inputs to the one device
        own = None
    origin = getattr(own or type(module).forward, "__module__", None) or ""
    known = ("transformers.", "liger_kernel.") if own is None else ("liger_kernel.",)
    if not origin.startswith(known):
        raise TypeError(
            f"{type(module).__name__}.forward has been overridden or wrapped, and vlkernels would bypass that; "
            "call vlkernels.patch first and wrap afterwards (before accelerator.prepare, for example)"
        )
