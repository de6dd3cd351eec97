"""From an agent's result to a reward: the built-in graders, and the user's evaluators."""
