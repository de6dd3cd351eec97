"""The driver's default pace. The command line reads it at start-up, so this module imports nothing."""

# Seconds for one rollout.
TIMEOUT = 1800
# Calls a second, within AgentCore's default quotas.
START_RATE = 25
POLL_RATE = 500
STOP_RATE = 100
TRAINING_CONCURRENCY = 256

# The settings that say only where and how fast a run goes.
PLACE_AND_PACE = frozenset(
    "store journal run_id gateway host port admin_key advertise_url sandbox s3_bucket "
    "concurrency start_rate poll_rate stop_rate".split()
)
