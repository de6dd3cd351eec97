"""Searches every file of a store, and kills a process in the middle of forgetting."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from rolltap.store.catalog import Catalog
from rolltap.store.forgetting import forget

_ON_S3 = ["shards", "rewards", "images", "index", "forgetting", "abandoned", "releases"]


def traces(needles, *stores):
    """Return each key, in folders or on S3, whose name or bytes hold one of the needles."""
    needles = [needle.encode() if isinstance(needle, str) else needle for needle in needles]
    found = []
    for objects in (Catalog(store).objects for store in stores):
        for top in objects.names("") if not objects.remote else _ON_S3:
            is_file = not objects.remote and Path(objects.url, top).is_file()
            for key in [top] if is_file else objects.entries(top):
                try:
                    content = key.encode() + objects.get(key)
                except FileNotFoundError:
                    continue
                if any(needle in content for needle in needles):
                    found.append(key)
    return found


def kill_at_each_step(store, copies, user):
    """Forget a user in copy after copy of a store, each time with a SIGKILL one change later."""
    for survived in itertools.count():
        copy = shutil.copytree(store, copies / f"{survived:03d}")
        if child := os.fork():
            if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
                return status
            continue
        changes = iter(range(survived))

        def die(event, arguments, changes=changes):
            is_change = event in ("os.rename", "os.remove") and os.path.lexists(arguments[0])
            if is_change and next(changes, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

        # A kill loses nothing that is not synced, and the many copies would wait for the disk.
        os.fsync = lambda fd: None
        sys.addaudithook(die)
        forget(Catalog(copy), user=user)
        os._exit(0)


if __name__ == "__main__":
    sys.exit(kill_at_each_step(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]))
