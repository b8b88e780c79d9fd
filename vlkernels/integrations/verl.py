"""verl imports this through its `verl.plugins` entry point. It does nothing unless VLKERNELS_ENABLE is set."""

from vlkernels import environment


def _load() -> None:
    try:
        if not environment.enabled():
            return
        chunk = environment.vision_chunk()
    except ValueError as error:
        raise SystemExit(f"vlkernels: {error}") from error  # verl would swallow an Exception

    from wrapt import register_post_import_hook

    from vlkernels.integrations.megatron.bridge import PROVIDERS_MODULE, patch_all_providers

    # verl's driver and rollout processes load this too, and cannot import Megatron without a GPU.
    register_post_import_hook(lambda _: patch_all_providers(chunk), PROVIDERS_MODULE)


__all__: list[str] = []
_load()
