"""Stores each image in one file, named by the SHA-256 of its bytes."""

import hashlib
import os
import re
from functools import lru_cache
from pathlib import Path

from rolltap.errors import ImageNotFound, StoreUnavailable
from rolltap.store.catalog import Catalog
from rolltap.store.objects import on_s3
from rolltap.utils.files import atomic_write, make_folder

_is_digest = re.compile(r"[0-9a-f]{64}").fullmatch
# Making a client for S3 takes longer than reading an image.
_catalog = lru_cache(8)(Catalog)


class ImageDamaged(StoreUnavailable):
    """An image's bytes no longer match its digest."""


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def write_image(store: Path, data: bytes) -> str:
    """Write an image durably, and return its digest."""
    digest = digest_of(data)
    if renew_image(store, digest):
        return digest
    folder = store / "images"
    try:
        make_folder(folder)
        with atomic_write(folder / digest) as draft:
            draft.write_bytes(data)
    except OSError as error:
        raise StoreUnavailable(
            f"Cannot write to the store {store}: {error}. Free some room, then retry."
        ) from None
    return digest


def renew_image(store: Path, digest: str) -> bool:
    """Touch an image's file so that pruning keeps it, and return whether the file exists."""
    try:
        os.utime(store / "images" / digest)
    except OSError:
        return False
    return True


def read_recent_image(folder: str | Path, store: str | Path, digest: str) -> bytes:
    """Read an image from a gateway's local folder, or else from its store."""
    try:
        # Until its session is published, an image is only beside the journal.
        return read_image(folder, digest)
    except ImageNotFound:
        return read_image(store, digest)


def read_image(store: str | Path, digest: str) -> bytes:
    """Return the PNG or JPEG file that a row's `images` column names."""
    if not _is_digest(digest):
        raise ImageNotFound(f"{digest!r:.80} is not an image's digest. Take one from the `images` column.")
    try:
        data = (_catalog(store) if on_s3(store) else Catalog(store)).objects.get(f"images/{digest}")
    except FileNotFoundError:
        raise ImageNotFound(
            f"The store {store} has no image {digest}. Copy its images folder along with its shards."
        ) from None
    except OSError as error:
        raise StoreUnavailable(f"Cannot read the image {digest} in the store {store}: {error}.") from None
    if digest_of(data) != digest:
        raise ImageDamaged(f"The image {digest} in the store {store} is damaged. Restore or delete it.")
    return data
