"""A folder given as --journal names its store, so that its sessions cannot end up in another."""

import secrets
from contextlib import suppress
from pathlib import Path

from rolltap.errors import SetupError
from rolltap.store.catalog import Catalog
from rolltap.store.objects import make_folder, whole_file

_OWNER = "store.txt"


def claim(folder: Path, catalog: Catalog) -> None:
    make_folder(folder)
    with whole_file(folder / _OWNER, folder / f".{secrets.token_hex(4)}.tmp") as draft:
        draft.write_text(catalog.objects.url, "utf-8")


def check_owner(folder: Path, catalog: Catalog) -> None:
    with suppress(FileNotFoundError):
        if (owner := (folder / _OWNER).read_text("utf-8").strip()) != catalog.objects.url:
            raise SetupError(f"{folder} holds the journal of {owner}. Give this store another folder.")


def check_journal(folder: Path, catalog: Catalog) -> None:
    """For the commands that are pointed at a gateway's folder."""
    if not (folder / "journal").is_dir():
        raise SetupError(f"{folder} holds no journal. Give the gateway's --journal folder.")
    check_owner(folder, catalog)
