"""Where the files and folders are that trainers load by path."""

from pathlib import Path

PLUGINS = {"swift": "integrations/swift/plugin/vlkernels_swift.py", "trinity": "integrations/trinity/plugin"}


def plugin_path(trainer: str) -> Path:
    return Path(__file__).resolve().parents[1] / PLUGINS[trainer]
