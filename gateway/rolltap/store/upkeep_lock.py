"""Makes merging, pruning and forgetting take turns, so that none puts back what another has deleted."""

import fcntl
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import msgspec
import psutil
from msgspec import Struct

from rolltap.errors import StoreUnavailable
from rolltap.store.objects import Objects
from rolltap.utils.files import make_folder

_KEY = "index/upkeep.lock"
_WAIT_SECONDS = 600
_POLL_SECONDS = 0.25
_RENEW_SECONDS = 10
_EXPIRY_SECONDS = 60


class UpkeepBusy(StoreUnavailable):
    def __init__(self, url: str) -> None:
        super().__init__(f"Another process is merging, pruning or forgetting in {url}. Retry after it.")


class _Holder(Struct, frozen=True):
    token: str
    host: str
    pid: int
    renewed_at: float

    @property
    def is_running(self) -> bool:
        has_died = self.host == socket.gethostname() and not psutil.pid_exists(self.pid)
        return not has_died and time.time() - self.renewed_at < _EXPIRY_SECONDS


def upkeep_lock(
    objects: Objects, give_up: threading.Event | None = None
) -> AbstractContextManager[Callable[[], None]]:
    """Hold the store's lock. Raise UpkeepBusy if it is still taken after a long wait, or at `give_up`.

    It gives a function to call before each write of a shard, which raises if the lock has been lost.
    """
    return (_leased if objects.remote else _locked)(objects, give_up or threading.Event())


def _take(attempt: Callable[[], None], url: str, give_up: threading.Event) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        with suppress(BlockingIOError, UpkeepBusy):
            return attempt()
        if give_up.wait(_POLL_SECONDS) or time.monotonic() >= deadline:
            raise UpkeepBusy(url)


@contextmanager
def _locked(objects: Objects, give_up: threading.Event) -> Iterator[Callable[[], None]]:
    path = Path(objects.url, _KEY)
    make_folder(path.parent)
    with path.open("w") as file:
        _take(lambda: fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB), objects.url, give_up)
        yield lambda: None


@contextmanager
def _leased(objects: Objects, give_up: threading.Event) -> Iterator[Callable[[], None]]:
    token = secrets.token_hex(8)
    ending = threading.Event()

    def write(*, is_first: bool = False, is_last: bool = False) -> None:
        def change(old: bytes | None) -> bytes:
            other = msgspec.json.decode(old or b"null", type=_Holder | None)
            is_free = is_first and not (other and other.is_running)
            if not (is_free or (other and other.token == token)):
                raise UpkeepBusy(objects.url)
            holder = _Holder(token, socket.gethostname(), psutil.Process().pid, time.time())
            return msgspec.json.encode(None if is_last else holder)

        objects.update(_KEY, change)

    def keep() -> None:
        while not ending.wait(_RENEW_SECONDS):
            with suppress(StoreUnavailable):
                write()

    _take(lambda: write(is_first=True), objects.url, give_up)
    keeper = threading.Thread(target=keep, name="rolltap-upkeep", daemon=True)
    keeper.start()
    try:
        yield write
    finally:
        ending.set()
        keeper.join()
        # A lease that cannot be given back expires.
        with suppress(StoreUnavailable):
            write(is_last=True)
