"""Plays the episodes of OpenEnv servers."""
