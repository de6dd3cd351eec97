"""Finds a full disk, which can make any rollout fail."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

_FULL_DISK_BYTES = 1 << 20


def full_disk(run_folder: Path | None) -> Path | None:
    """Return a folder that agents here write to, if its disk has no room."""
    for folder in filter(None, (Path(tempfile.gettempdir()), Path(), run_folder)):
        with suppress(OSError):
            if shutil.disk_usage(folder).free < _FULL_DISK_BYTES:
                return folder.absolute()
    return None
