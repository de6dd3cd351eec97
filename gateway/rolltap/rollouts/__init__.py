"""The asyncio driver of rollouts, and the hosts on which agents run."""
