"""Defines the commands `rolltap merge`, `rolltap prune` and `rolltap forget`."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer

from rolltap.cli.options import ExistingStore
from rolltap.config import seconds_in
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


def prune(
    store: ExistingStore,
    older_than: Annotated[
        str | None, typer.Option(help="Delete rows that finished longer ago than this, such as 12h or 7d.")
    ] = None,
    before_step: Annotated[
        int | None, typer.Option(help="Delete rows of steps below this one.", min=0, max=2**63 - 1)
    ] = None,
    run_id: Annotated[
        list[str] | None, typer.Option(help="Delete rows of this run. Repeat it for more.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Apply the limits to every run, and to an app's rated sessions.")
    ] = False,
    journal: Annotated[
        Path | None, typer.Option(help="A gateway's --journal folder, whose copies of images go too.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be deleted.")] = False,
) -> None:
    """Delete the shards whose rows all meet every limit given, and the images that nothing needs."""
    from rich.filesize import decimal

    from rolltap.store import pruning
    from rolltap.store.catalog import Catalog

    if older_than is None and before_step is None and not run_id:
        raise SetupError("Say what to delete, with --older-than, --before-step or --run-id.")
    if everything and run_id:
        raise SetupError("--all takes every run, and --run-id only some. Give only one.")
    age = None if older_than is None else timedelta(seconds=seconds_in(older_than, "--older-than"))
    finished_before = None if age is None else datetime.now(UTC) - age
    rule = pruning.Rule(finished_before, before_step, run_id or None, everything)
    try:
        done = pruning.prune(Catalog.existing(store), rule, journal, dry_run=dry_run)
    except OSError as error:
        raise SetupError(f"Cannot prune {store}: {error}. Fix that, and run it again.") from None
    print(
        f"{'Would delete' if dry_run else 'Deleted'} {done.shards} shards ({done.rows} rows, "
        f"{decimal(done.size)}) and {done.images} images, leaving {done.shards_kept} shards."
    )


def forget(
    store: ExistingStore,
    user: Annotated[
        str | None, typer.Option(help="Forget each conversation with a request that named this user.")
    ] = None,
    session: Annotated[str | None, typer.Option(help="Forget the session with this ID.")] = None,
    journal: Annotated[
        Path | None, typer.Option(help="With a store on S3, a gateway's --journal folder on this machine.")
    ] = None,
) -> None:
    """Remove a user's conversations, or one session, from every file. Gateways can go on meanwhile."""
    from rolltap.store import forgetting
    from rolltap.store.catalog import Catalog

    if (user is None) == (session is None):
        raise SetupError("Say what to forget, with either --user or --session.")
    done = forgetting.forget(Catalog.existing(store), user=user, session_id=session, journal=journal)
    if done.sessions:
        print(f"Forgot {done.sessions} conversation{'s' * (done.sessions > 1)}.")
    else:
        wanted = "such session" if session else "conversation of that user"
        print(f"Nothing was forgotten: {store} has no {wanted}.")
    if done.first_release:
        whose = "them" if done.sessions else "those that were forgotten earlier"
        print(
            f"{done.first_release} is the first release that learned from {whose}, and its weights keep "
            f"that. `rolltap releases {store}` lists the earlier ones, to roll back to."
        )
    elif done.sessions:
        print("No release has learned from them, and none will.")
