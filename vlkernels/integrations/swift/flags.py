"""Joining repeated `--external_plugins` flags, of which ms-swift would keep only the last.

If the last is the user's, ms-swift never loads our plugin, so this has to run before ms-swift does. For that
`plugin/vlkernels_swift.pth` is installed into site-packages. It calls this as Python starts, and only if the command
line names our plugin's file.
"""

_SPELLINGS = ("--external_plugins", "--external-plugins")


def join_plugin_flags(words: list[str]) -> None:
    """Rewrite a command line in place, so that its first `--external_plugins` has the files of them all, in order."""
    files: list[str] = []
    others: list[str] = []
    places: list[int] = []  # where each of the flags stood among the other words
    is_file = False
    for word in words:
        name, _, value = word.partition("=")
        if name in _SPELLINGS:
            places.append(len(others))
            files += [value] if value else []
            is_file = not value
        elif is_file := is_file and not word.startswith("-"):
            files.append(word)
        else:
            others.append(word)
    if len(places) > 1:
        words[:] = [*others[: places[0]], _SPELLINGS[0], *dict.fromkeys(files), *others[places[0] :]]
