"""A layout as a command to paste. Each needs only the installed packages and the user's dataset."""
