"""Plumbing that knows nothing of chats, tokens or rollouts."""
