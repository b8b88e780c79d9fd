"""Checking and timing every kernel on the user's device."""
