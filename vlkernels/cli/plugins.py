"""Where the files and folders are that hosts load by path."""

from pathlib import Path

PLUGINS = {"swift": "integrations/swift/plugin/vlkernels_swift.py", "trinity": "integrations/trinity/plugin"}


def plugin_path(host: str) -> Path:
    return Path(__file__).resolve().parents[1] / PLUGINS[host]
