"""The driver's default pace. The command line reads it at start-up, so this module imports nothing."""

# Seconds for one rollout.
TIMEOUT = 1800
# Calls a second, within AgentCore's default quotas.
START_RATE = 25
POLL_RATE = 500
STOP_RATE = 100
TRAINING_CONCURRENCY = 256
