"""A rollout as a tree of turns: what is recorded, how requests find their place in it, and its rows."""
