"""Records an invocation on disk, without its payload, which carries an API key."""

import hashlib
import json
import os
from pathlib import Path


class Record:
    """Keeps an invocation's file, which is empty from the start until it gets the final reply."""

    def __init__(self, folder: Path, session_id: str | None, invocation_id: str) -> None:
        # The name is a digest, since a session ID is the caller's text and some file systems ignore case.
        self.name = hashlib.sha256(json.dumps([session_id, invocation_id]).encode()).hexdigest()
        self._path = folder / f"{self.name}.json"

    def claim(self) -> bool:
        """Claim the invocation. Return True for the first caller only, even across restarts."""
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            self._path.touch(mode=0o600, exist_ok=False)
        except FileExistsError:
            return False
        return True

    def read(self) -> bytes | None:
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return None

    def finish(self, reply: bytes) -> None:
        draft = self._path.with_suffix(".draft")
        draft.touch(mode=0o600)
        with draft.open("wb") as file:
            file.write(reply)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)
