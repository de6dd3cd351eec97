"""This package has the asyncio driver of rollouts, and the hosts on which agents run."""
