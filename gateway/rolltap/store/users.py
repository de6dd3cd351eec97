"""Turns a request's user into a keyed hash, which is all that a store keeps of the name."""

import hashlib
import secrets
from contextlib import suppress
from pathlib import Path

from rolltap.errors import SetupError
from rolltap.store.objects import Objects
from rolltap.utils.files import atomic_write, make_folder

KEY = "forgetting/user.key"
_KEY_BYTES = 32
_MARK_CHARACTERS = 8


class UserKey:
    def __init__(self, secret: bytes, where: object) -> None:
        if len(secret) != _KEY_BYTES:
            raise SetupError(f"{where}/{KEY} is damaged. Restore it: no user can be found without it.")
        self._secret = secret
        # Each hash starts with this, which shows the shards that were copied in from another store.
        self.mark = hashlib.sha256(secret).hexdigest()[:_MARK_CHARACTERS]

    @classmethod
    def of_store(cls, objects: Objects) -> "UserKey":
        """Return the store's key, which the first caller makes."""
        try:
            return cls(objects.get(KEY), objects.url)
        except FileNotFoundError:
            objects.update(KEY, lambda old: old or secrets.token_bytes(_KEY_BYTES))
            return cls(objects.get(KEY), objects.url)

    @classmethod
    def copy_in(cls, folder: Path) -> "UserKey | None":
        with suppress(FileNotFoundError):
            return cls((folder / KEY).read_bytes(), folder)
        return None

    def copy_to(self, folder: Path) -> None:
        """Keep the key beside a journal, for a start while S3 is down."""
        make_folder((folder / KEY).parent)
        with atomic_write(folder / KEY) as draft:
            draft.write_bytes(self._secret)

    @staticmethod
    def mark_of(user_hash: str) -> str:
        return user_hash[:_MARK_CHARACTERS]

    def hash(self, user: str) -> str:
        name = user.encode(errors="replace")
        return self.mark + hashlib.blake2b(name, key=self._secret, digest_size=16).hexdigest()
