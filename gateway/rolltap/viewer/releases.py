"""Builds the viewer's data for the page of releases."""

import msgspec
import pyarrow as pa

from rolltap.store.evidence import Evidence, Observation
from rolltap.store.releases import ReleaseLog
from rolltap.utils.json import Json
from rolltap.viewer.inventory import Inventory
from rolltap.viewer.queries import Page, where

_VERSIONS = 20


class Paging(msgspec.Struct, forbid_unknown_fields=True):
    page: Page = 1


def releases(inventory: Inventory, paging: Paging) -> Json:
    history = ReleaseLog(inventory.objects).read()
    newest_first = list(history.versions.values())[::-1] if history.events else []
    pages = max(1, -(-len(newest_first) // _VERSIONS))
    page = min(paging.page, pages)
    shown = [version.name for version in newest_first[(page - 1) * _VERSIONS : page * _VERSIONS]]
    conversations = inventory.table.select(["served", "observation"])
    served = {name: _evidence(table) for name in shown if (table := where(conversations, served=name))}
    described = {version["version"]: version for version in history.described(served)}
    return {
        "store": inventory.state(),
        "live": history.live.name,
        "candidate": history.candidate and history.candidate.name,
        "page": page,
        "pages": pages,
        "versions": msgspec.to_builtins([described[name] for name in shown]),
    }


def _evidence(conversations: pa.Table) -> Evidence:
    return Evidence.of(map(Observation._make, conversations["observation"].to_pylist()))
