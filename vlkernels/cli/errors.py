"""Errors as the command line shows them."""

import os


def one_line(error: Exception) -> str:
    """Word an error as one line. With VLKERNELS_TRACEBACK=1 it is raised instead."""
    if os.environ.get("VLKERNELS_TRACEBACK") == "1":
        raise error
    message = str(error).strip().partition("\n")[0]
    if isinstance(error, ValueError | TypeError | OSError):
        return message
    return f"{type(error).__name__}: {message} (VLKERNELS_TRACEBACK=1 shows where)"
