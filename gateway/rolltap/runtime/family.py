"""Ends what a session's app has started, as the end of its microVM would."""

import os
from contextlib import suppress

import psutil


def kill_family(leader: int) -> None:
    """Kill a POSIX session's leader, members and their descendants, but for the caller."""
    killed = {os.getpid()}
    # One of them may fork between the listing and the kill.
    while found := _family(leader) - killed:
        for pid in found:
            with suppress(psutil.Error):
                psutil.Process(pid).kill()
        killed |= found


def _family(leader: int) -> set[int]:
    pids: set[int] = set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid not in pids and os.getsid(pid) == leader:
                pids.add(pid)
                pids.update(child.pid for child in psutil.Process(pid).children(recursive=True))
    return pids
