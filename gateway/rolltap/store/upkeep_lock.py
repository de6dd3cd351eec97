"""Makes merging, pruning and forgetting take turns, so that none puts back what another has deleted."""

import fcntl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path

from rolltap.errors import StoreUnavailable
from rolltap.store.lease import Lease, LeaseTaken
from rolltap.store.objects import Objects, T
from rolltap.utils.files import make_folder

_KEY = "index/upkeep.lock"
_WAIT_SECONDS = 600
_POLL_SECONDS = 0.25


class UpkeepBusy(StoreUnavailable):
    def __init__(self, url: str) -> None:
        super().__init__(f"Another process is merging, pruning or forgetting in {url}. Retry after it.")


def upkeep_lock(
    objects: Objects, give_up: threading.Event | None = None
) -> AbstractContextManager[Callable[[], None]]:
    """Hold the store's lock. Raise UpkeepBusy if it is still taken after a long wait, or at `give_up`.

    It gives a function to call before each write of a shard, which raises if the lock has been lost.
    """
    return (_leased if objects.remote else _locked)(objects, give_up or threading.Event())


def _take(attempt: Callable[[], T], url: str, give_up: threading.Event) -> T:
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        with suppress(BlockingIOError, LeaseTaken):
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
    def take() -> Lease:
        return Lease(objects, _KEY, "process is merging, pruning or forgetting in")

    with closing(_take(take, objects.url, give_up)) as lease:
        yield lease.renew
