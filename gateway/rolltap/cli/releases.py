"""Defines the commands `rolltap releases` and `rolltap rollback`."""

import time
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from rolltap.cli.options import ExistingStore
from rolltap.errors import SetupError

if TYPE_CHECKING:
    from rolltap.store.evidence import Evidence


def releases(
    store: ExistingStore,
    as_json: Annotated[bool, typer.Option("--json", help="Print the versions as JSON.")] = False,
) -> None:
    """List the versions that `train --follow` has proposed for an app, with the evidence for each."""
    from rolltap.store.catalog import Catalog
    from rolltap.store.evidence import AppTraffic
    from rolltap.store.releases import FOLDER, ReleaseLog

    catalog = Catalog.existing(store)
    history = ReleaseLog(catalog.objects).read()
    served = AppTraffic(catalog).evidence() if history.events else {}
    if as_json:
        print(msgspec.json.encode(history.described(served)).decode())
        return
    if not history.events:
        print(f"{store} has no releases. `rolltap train --from {store} --follow` proposes them.")
        return
    for version in history.versions.values():
        heading = f"{version.name}  {'LIVE' if version is history.live else version.state}"
        if proposed := version.proposed:
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(proposed.at))
            heading += f"  {when}  from v{proposed.parent}, step {proposed.step} of {proposed.run_id}"
        print(heading if proposed else f"{heading}  the model as it was given")
        if version.judged:
            print(f"    {version.judged.reason}")
        for evidence in version.validations.values():
            print(f"    held out:  {_summary(evidence, 'tasks')}")
        if version.name in served:
            print(f"    users:     {_summary(served[version.name], 'conversations')}")
        if proposed and version.was_released:
            print(f"    adapter:   {store.rstrip('/')}/{FOLDER}/{proposed.adapter}")


def rollback(
    store: ExistingStore,
    version: Annotated[
        str | None,
        typer.Argument(help="A release, such as v3. By default, the one before the live one. v0 is --model."),
    ] = None,
) -> None:
    """Make an earlier release live. The store's gateways and its trainer follow within seconds."""
    from rolltap.store.catalog import Catalog
    from rolltap.store.releases import ReleaseLog, version_number

    number = None if version is None else version_number(f"v{version.removeprefix('v')}")
    if version is not None and number is None:
        raise SetupError(f"{version!r} is not a version. Give one such as v3, from `rolltap releases`.")
    log = ReleaseLog(Catalog.existing(store).objects)
    try:
        if not (before := log.read()).events:
            raise SetupError(f"{store} has no releases, so there is nothing to roll back.")
        live = log.roll_back(number).live
    except OSError as error:
        raise SetupError(f"Cannot roll back {store}: {error}. Fix that, and run it again.") from None
    print(
        f"{live.name} is live"
        + ("." if live.number == before.live.number else f", after {before.live.name}.")
    )


def _summary(evidence: "Evidence", unit: str) -> str:
    reward = evidence.reward
    mean = f"reward {reward.mean:.3f} over {reward.count:,}" if reward.count else "no reward in any"
    faults = ", ".join(f"{measure.mean:.0%} {name}" for name, measure in evidence.faults.items())
    return f"{mean} of {evidence.unrated.count:,} {unit}; replies {faults}"
