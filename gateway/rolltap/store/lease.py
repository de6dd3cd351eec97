"""Gives one process at a time a role in a store, such as following it, whichever machines share it."""

import secrets
import socket
import threading
import time
from contextlib import suppress

import msgspec
import psutil
from msgspec import Struct, structs

from rolltap.errors import SetupError, StoreUnavailable
from rolltap.store.objects import Objects

FOLLOWER = "releases/follower.json"
_RENEW_SECONDS = 10
# Clocks are taken to agree to well within this.
_EXPIRY_SECONDS = 60


class LeaseTaken(SetupError):
    """Another process has the role."""


class _Holder(Struct, frozen=True):
    token: str
    host: str
    pid: int
    started_at: float
    renewed_at: float

    @property
    def is_fresh(self) -> bool:
        return time.time() - self.renewed_at < _EXPIRY_SECONDS

    @property
    def is_running(self) -> bool:
        if self.host != socket.gethostname():
            return self.is_fresh
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.pid)
            # Another process may have got its ID since.
            return bool(abs(process.create_time() - self.started_at) < 2 and process.status() != "zombie")
        return False


def is_followed(objects: Objects) -> bool:
    """Say whether a trainer has lately shown that it is following the store."""
    try:
        holder = _decode(objects.get(FOLLOWER))
    except FileNotFoundError:
        return False
    return holder is not None and holder.is_fresh


class Lease:
    """Holds the role that `key` stands for, from when it is made until it is closed."""

    def __init__(self, objects: Objects, key: str = FOLLOWER, rival: str = "trainer follows") -> None:
        self._objects = objects
        self._key = key
        self._rival = rival
        process = psutil.Process()
        self._holder = _Holder(
            secrets.token_hex(8), socket.gethostname(), process.pid, process.create_time(), time.time()
        )
        self._is_taken = False
        self.renew()
        self._is_taken = True
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="rolltap-lease", daemon=True)
        self._thread.start()

    def renew(self) -> None:
        """Show that this process is running. Raise LeaseTaken if another one has the role."""

        def change(old: bytes | None) -> bytes:
            other = _decode(old)
            if other and other.token != self._holder.token and (self._is_taken or other.is_running):
                raise LeaseTaken(
                    f"Another {self._rival} {self._objects.url}: process {other.pid} on {other.host}. Stop "
                    f"it first. If its machine is down, the store is free after {_EXPIRY_SECONDS} s."
                )
            if self._is_taken and other is None:
                raise LeaseTaken(f"Another process has had {self._objects.url} meanwhile. Run this again.")
            return msgspec.json.encode(structs.replace(self._holder, renewed_at=time.time()))

        try:
            self._objects.update(self._key, change)
        except OSError as error:
            raise StoreUnavailable(f"Cannot write to {self._objects.url}: {error}.") from None

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

        def free(old: bytes | None) -> bytes:
            holder = _decode(old)
            return old if old and holder and holder.token != self._holder.token else b"null"

        # A lease that cannot be given back expires.
        with suppress(OSError, StoreUnavailable):
            self._objects.update(self._key, free)

    def _keep(self) -> None:
        while not self._closing.wait(_RENEW_SECONDS):
            # The holder renews it before each change that it makes, and meets the error there.
            with suppress(StoreUnavailable, SetupError):
                self.renew()


def _decode(data: bytes | None) -> _Holder | None:
    holder: _Holder | None = msgspec.json.decode(data or b"null", type=_Holder | None)
    return holder
