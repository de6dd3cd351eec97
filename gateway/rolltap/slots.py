"""A process's place among the workers or replicas that share one address."""

import uuid
import zlib
from typing import NamedTuple


def slot_of(session_id: str, count: int) -> int:
    return zlib.crc32(session_id.encode(errors="replace")) % count


class Slot(NamedTuple):
    number: int = 0
    of: int = 1

    def new_session_id(self) -> str:
        """One whose requests will be routed here."""
        while slot_of(session_id := str(uuid.uuid4()), self.of) != self.number:
            pass
        return session_id


ALONE = Slot()
