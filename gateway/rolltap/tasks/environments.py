"""Says which environment a task belongs to. Its fields tell, since nothing else reaches a trainer's shim."""

from collections.abc import Iterable
from contextlib import suppress

import msgspec

from rolltap.errors import SetupError
from rolltap.utils.json import Json

# Each is the prefix of a source of tasks, and the field in which those tasks name their environment.
OPENENV = "openenv"
VERIFIERS = "verifiers"
# This is the cause of a rollout whose environment was down.
ENVIRONMENT_UNAVAILABLE = "environment_unavailable"
# An environment with no end of tasks gives this many, unless there is a limit.
ENDLESS_TRAIN_SIZE = 10_000
ENDLESS_TEST_SIZE = 100


def environment_of(task: Json) -> str | None:
    """Return `OPENENV` or `VERIFIERS`, or None for a task that belongs to no environment."""
    if isinstance(task.get(OPENENV), str):
        return OPENENV
    # Other data sets have a field of this name too.
    settings = task.get(VERIFIERS)
    return VERIFIERS if isinstance(settings, dict) and isinstance(settings.get("taskset"), dict) else None


def endless_size(split: str | None, limit: int | None) -> int:
    return limit or (ENDLESS_TRAIN_SIZE if split == "train" else ENDLESS_TEST_SIZE)


def parse_options(pairs: Iterable[str]) -> Json:
    """Read `key=value` pairs. A value is JSON if it can be read so, and else text, as `null` always is."""
    options: Json = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (key and equals) or key in options:
            raise SetupError(f"Write each of an environment's options once, as key=value, unlike {pair!r}.")
        options[key] = text
        # `null` is the name of verifiers' plain harness.
        if text != "null":
            with suppress(msgspec.DecodeError):
                options[key] = msgspec.json.decode(text)
    return options
