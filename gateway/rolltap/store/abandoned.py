"""The sessions of a training run that went into no kept weights, because it resumed from before them."""

from collections.abc import Collection

import msgspec

from rolltap.store.objects import Objects

_FOLDER = "abandoned"


def abandon(objects: Objects, run_id: str, session_ids: Collection[str]) -> None:
    def add(old: bytes | None) -> bytes:
        return msgspec.json.encode(sorted({*_decoded(old or b"[]"), *session_ids}))

    if session_ids:
        objects.update(f"{_FOLDER}/{run_id}.json", add)


def abandoned(objects: Objects, run_ids: Collection[str] | None = None) -> list[str]:
    """Of these runs, or of all."""
    names = [name for name in objects.names(_FOLDER) if name.endswith(".json")]
    wanted = [name for name in names if run_ids is None or name.removesuffix(".json") in run_ids]
    return [session_id for name in wanted for session_id in _decoded(objects.get(f"{_FOLDER}/{name}"))]


def _decoded(data: bytes) -> list[str]:
    return msgspec.json.decode(data, type=list[str])
