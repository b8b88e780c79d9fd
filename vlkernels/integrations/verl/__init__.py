"""verl imports this through its `verl.plugins` entry point. It does nothing unless VLKERNELS_ENABLE is set."""

from vlkernels.frameworks import environment


def _load() -> None:
    try:
        if environment.enabled():
            from vlkernels.integrations.verl.install import install

            install()
    except Exception as error:
        raise SystemExit(f"vlkernels cannot start in verl: {error}") from error  # verl would swallow an Exception


__all__: list[str] = []
_load()
