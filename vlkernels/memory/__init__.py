"""Budgets and footprints, without torch, for the runtime and the planner alike."""
