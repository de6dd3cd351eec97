"""A process's place among the workers or replicas that share one address."""

import secrets
import uuid
import zlib
from collections.abc import Callable
from typing import NamedTuple

from rolltap.placeholders import names_nothing


def slot_of(name: str, count: int) -> int:
    return zlib.crc32(name.encode(errors="replace")) % count


def home_of(session_id: str, count: int) -> int:
    """A name that looks like no key goes where keyless calls go, among gateways that do not spread those."""
    return 0 if names_nothing(session_id) else slot_of(session_id, count)


class Slot(NamedTuple):
    number: int = 0
    of: int = 1

    def new_session_id(self) -> str:
        return self._routed_here(lambda: str(uuid.uuid4()))

    def new_reply_id(self) -> str:
        return self._routed_here(lambda: secrets.token_hex(12))

    def _routed_here(self, draw: Callable[[], str]) -> str:
        while slot_of(name := draw(), self.of) != self.number:
            pass
        return name


ALONE = Slot()
