"""Runs Harbor's tasks with its environments, agents and verifiers. It needs the `harbor` extra."""
