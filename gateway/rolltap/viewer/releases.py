"""Builds the viewer's data for the page of releases."""

import msgspec
import pyarrow as pa

from rolltap.store.evidence import Evidence, Observation
from rolltap.store.releases import ReleaseLog
from rolltap.utils.json import Json
from rolltap.viewer.inventory import Inventory
from rolltap.viewer.queries import Page, paged, where

_VERSIONS = 20


class Paging(msgspec.Struct, forbid_unknown_fields=True):
    page: Page = 1


def releases(inventory: Inventory, query: Paging) -> Json:
    history = ReleaseLog(inventory.objects).read()
    newest_first = list(history.versions.values())[::-1] if history.events else []
    on_page, paging = paged(len(newest_first), _VERSIONS, query.page)
    shown = [version.name for version in newest_first[on_page]]
    conversations = inventory.table.select(["served", "observation"])
    served = {name: _evidence(table) for name in shown if (table := where(conversations, served=name))}
    described = {version["version"]: version for version in history.described(served)}
    return {
        "store": inventory.state(),
        "live": history.live.name,
        "candidate": history.candidate and history.candidate.name,
        **paging,
        "versions": msgspec.to_builtins([described[name] for name in shown]),
    }


def _evidence(conversations: pa.Table) -> Evidence:
    return Evidence.of(map(Observation._make, conversations["observation"].to_pylist()))
