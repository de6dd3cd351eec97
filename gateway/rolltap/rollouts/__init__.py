"""The asyncio driver of rollouts, and the places where agents run."""
