"""verl: `rolltap_trainers.verl.agent_loop.RolltapAgentLoop`, and a recipe that launches it."""
