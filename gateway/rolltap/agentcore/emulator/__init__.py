"""`rolltap runtime`: a local emulator of AgentCore's data plane."""
