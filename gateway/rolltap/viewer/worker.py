"""This process reads a store for the viewer. It never writes, so it may be killed at any moment."""

import gc
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from rolltap.errors import InvalidRequest, RolltapError
from rolltap.store.images import read_recent_image
from rolltap.viewer import details, overview, queries, releases, tasks
from rolltap.viewer.inventory import Inventory
from rolltap.viewer.worker_client import ViewerResponse
from rolltap.vision.image_files import plain_format

logger = logging.getLogger("rolltap")

_IDLE_SECONDS = 600
_NICENESS = 5


class _Image(msgspec.Struct, forbid_unknown_fields=True):
    digest: str


class _Model(msgspec.Struct, forbid_unknown_fields=True):
    name: str


class _WithoutPandas:
    """Hides pandas, which pyarrow would import needlessly, doubling this process's start-up time."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


# Each page has a type for its parameters, and a function that answers it.
_PAGES: dict[str, tuple[type, Callable[[Inventory, Any], dict[str, Any]]]] = {
    "overview": (overview.Scope, overview.overview),
    "sessions": (queries.Query, queries.sessions),
    "tasks": (tasks.TaskQuery, tasks.tasks),
    "task": (tasks.TaskName, tasks.task),
    "group": (details.GroupName, details.group),
    "session": (details.SessionName, details.session),
    "row": (details.RowName, details.row),
    "releases": (releases.Paging, releases.releases),
}


def serve(connection: Connection, store: str, folder: Path | None) -> None:
    inventory = None
    while connection.poll(_IDLE_SECONDS):
        name, parameters = connection.recv()
        try:
            inventory = inventory or Inventory(store, folder)
            answer = _answer(inventory, name, parameters)
        except RolltapError as error:
            answer = ViewerResponse.of_error(error)
        except Exception as error:
            logger.exception("The viewer failed on %s", name)
            answer = ViewerResponse.of_error(
                RolltapError(f"The viewer failed ({error!r:.200}). The log has more.")
            )
        connection.send(answer)
        # The next request meets the same error, and reports it.
        with suppress(RolltapError):
            while inventory and inventory.unread and not connection.poll():
                inventory.read_more()


def _answer(inventory: Inventory, name: str, parameters: dict[str, str]) -> ViewerResponse:
    if name == "image":
        digest = _parse(parameters, _Image).digest
        data = read_recent_image(inventory.folder or inventory.store, inventory.store, digest)
        return ViewerResponse(200, f"image/{plain_format(data)}", data)
    if name == "model":
        return _model(inventory, _parse(parameters, _Model).name)
    if name not in _PAGES:
        raise InvalidRequest(f"The viewer has no data called {name!r}. Reload the page.")
    kind, page = _PAGES[name]
    query = _parse(parameters, kind)
    inventory.refresh()
    return ViewerResponse.of(page(inventory, query))


def _parse(parameters: dict[str, str], kind: type) -> Any:
    try:
        # People type `.5` and `03`, which are no numbers in JSON.
        rewards = {name: float(value) for name, value in parameters.items() if name.endswith("_reward")}
        step = {"step": int(parameters["step"])} if parameters.get("step", "").isdecimal() else {}
        return msgspec.convert(parameters | rewards | step, kind, strict=False)
    except (msgspec.ValidationError, ValueError) as error:
        raise InvalidRequest(f"This link cannot be followed: {error}.") from None


def _model(inventory: Inventory, name: str) -> ViewerResponse:
    if name not in inventory.models:
        inventory.refresh()
    if name not in inventory.models:
        raise details.NotInStore(f"No session in this store is of the model {name!r}. Reload the page.")
    return ViewerResponse.of({})


if __name__ == "__main__":
    os.nice(_NICENESS)
    pa.set_cpu_count(1)
    # Otherwise garbage collection takes longer than decoding a merged shard's summaries.
    gc.set_threshold(200_000)
    sys.meta_path.insert(0, _WithoutPandas())
    _, descriptor, store, folder = sys.argv
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(descriptor)), store, Path(folder) if folder else None)
