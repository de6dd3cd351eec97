"""`rolltap merge`."""

from rolltap.cli.options import ExistingStore
from rolltap.errors import SetupError


def merge(store: ExistingStore) -> None:
    """Merge a store's small shards into large ones. Gateways and readers can go on meanwhile."""
    from rolltap.store import merging
    from rolltap.store.catalog import Catalog

    try:
        tally = merging.merge(Catalog.existing(store))
    except OSError as error:
        raise SetupError(
            f"Cannot merge {store}: {error}. Nothing is lost; fix that and run it again."
        ) from None
    print(f"Merged {tally.replaced} shards into {tally.written}." if tally.written else "Nothing to merge.")
