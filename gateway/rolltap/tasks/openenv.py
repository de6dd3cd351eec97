"""Loads the episodes of an OpenEnv server as tasks."""

import ssl
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

import httpx
import msgspec

from rolltap.errors import SetupError
from rolltap.tasks.environments import OPENENV, endless_size, parse_options
from rolltap.tasks.task import Task, TaskSet
from rolltap.utils.json import Json

PREFIX = f"{OPENENV}:"
# Seeds from here on are for training, and lower ones for testing. All fit a signed 32-bit number.
FIRST_TRAIN_SEED = 1 << 30
_SEEDS_PER_RUN = 1_000_000
_TEST_SPLITS = ("test", "validation", "val", "dev")
_REQUEST_SECONDS = 30


class EpisodeSpec(msgspec.Struct):
    """Holds the fields of a task that say which episode it is."""

    url: str = msgspec.field(name=OPENENV)
    # These are the arguments of the server's `reset`.
    reset: Json = {}
    # The server never ends an episode, so the model does, with a reply that has no action.
    open_ended: bool = False

    def __post_init__(self) -> None:
        self.url = _checked_url(self.url)


class _Dataset(NamedTuple):
    """Describes the tasks that a server lists through OpenEnv's Task API."""

    url: str
    splits: list[str]


def episode_of(task: Json, origin: str) -> EpisodeSpec:
    try:
        return msgspec.convert(
            {name: value for name, value in task.items() if value is not None}, EpisodeSpec
        )
    except (msgspec.ValidationError, SetupError) as error:
        raise SetupError(f"{origin} is no OpenEnv task: {error}") from None


def load(source: str, split: str | None, limit: int | None, seed: int) -> TaskSet:
    """Return a task for each seed, or for each entry of a split if the server lists its own tasks."""
    url, options = _parse(source)
    shared = {"open_ended": options.pop("open_ended")} if "open_ended" in options else {}
    if dataset := _dataset(url):
        split = _choose_split(dataset, split)
        count = _ask(url, f"{dataset.url}/num_tasks", _Count, {"split": split}).num_tasks
        resets: dict[str, Json] = {
            f"{split}-{index}": {"seed": index, "split": split, "index": index}
            for index in range(min(count, limit or count))
        }
    elif split in (None, "test", "train"):
        first = FIRST_TRAIN_SEED if split == "train" else 0
        offsets = (seed * _SEEDS_PER_RUN + index for index in range(endless_size(split, limit)))
        seeds = (first + offset % FIRST_TRAIN_SEED for offset in offsets)
        resets = {f"seed-{number}": {"seed": number} for number in seeds}
    else:
        raise SetupError(f"{source} has no split {split!r}. Its splits are test and train.")
    tasks = [
        Task(name, {"id": name, OPENENV: url, "reset": options | reset} | shared, f"{source}, {name}")
        for name, reset in resets.items()
    ]
    if not tasks:
        raise SetupError(f"{source} has no tasks in its split {split!r}. Choose another with --split.")
    return TaskSet(source, split or "test", tasks, None)


def has_test_split(source: object) -> bool:
    """Say whether a source is a server that has tasks to validate on, apart from those for training."""
    if not (isinstance(source, str) and source.startswith(PREFIX)):
        return False
    dataset = _dataset(_parse(source)[0])
    return dataset is None or _choose_split(dataset, None) != _choose_split(dataset, "train")


def action_schema(url: str) -> Json:
    schemas: _Schemas = _ask(url, f"{url}/schema", _Schemas)
    return schemas.action


class _Schemas(msgspec.Struct):
    action: Json


class _Count(msgspec.Struct):
    num_tasks: int


class _Split(msgspec.Struct):
    name: str


class _NotOffered(SetupError):
    """The server answers, and does not have this route."""


def _parse(source: str) -> tuple[str, Json]:
    address, _, query = source.removeprefix(PREFIX).partition("?")
    options = parse_options(unquote(pair) for pair in query.split("&") if pair)
    if taken := options.keys() & {"seed", "split", "index"}:
        raise SetupError(f"Each episode gets its own `{min(taken)}`. Use --seed, --split or a task file.")
    return _checked_url(address), options


def _checked_url(address: str) -> str:
    try:
        parts = urlsplit(address)
        is_url = parts.scheme in ("http", "https", "ws", "wss") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    if "@" in address.partition("//")[2].partition("/")[0]:
        raise SetupError("An OpenEnv server's URL is stored with the run, so it cannot hold a password.")
    if not is_url or parts.query or parts.fragment:
        raise SetupError(f"Give an OpenEnv server's URL like http://localhost:8000, not {address!r:.80}.")
    path = parts.path.rstrip("/").removesuffix("/ws")
    return parts._replace(scheme=parts.scheme.replace("ws", "http"), path=path).geturl()


def _dataset(url: str) -> _Dataset | None:
    action_schema(url)
    try:
        for name in _ask(url, f"{url}/list_environments", list[str]):
            routes = f"{url}/{quote(name)}"
            if splits := _ask(url, f"{routes}/splits", list[_Split]):
                return _Dataset(routes, [split.name for split in splits])
    except _NotOffered:
        pass
    return None


def _choose_split(dataset: _Dataset, wanted: str | None) -> str:
    names = (*_TEST_SPLITS, "train") if wanted is None else (wanted,)
    if split := next((name for name in names if name in dataset.splits), None):
        return split
    if len(dataset.splits) == 1 and wanted in (None, "train") and dataset.splits[0] not in _TEST_SPLITS:
        return dataset.splits[0]
    raise SetupError(
        f"The OpenEnv server has no split {wanted or 'test'!r}, only {', '.join(dataset.splits)}. "
        "Name one with --split, or in a task file."
    )


def _ask(server: str, url: str, shape: Any, body: Json | None = None) -> Any:
    try:
        # As the episodes' own connections, this uses no proxy.
        with httpx.Client(timeout=_REQUEST_SECONDS, trust_env=False, verify=_verify(url)) as http:
            response = http.request("GET" if body is None else "POST", url, json=body)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SetupError(
            f"No OpenEnv server answers at {server} ({type(error).__name__}). Start it, or correct the URL."
        ) from None
    try:
        return msgspec.json.decode(response.raise_for_status().content, type=shape)
    except (httpx.HTTPStatusError, msgspec.DecodeError):
        kind = _NotOffered if response.status_code in (404, 501) else SetupError
        raise kind(
            f"{url} did not answer as an OpenEnv server does (status {response.status_code}). "
            "Check the URL, and the server's log."
        ) from None


def _verify(url: str) -> Any:
    """Return the system's certificates, which take time to load and which plain HTTP does not need."""
    return ssl.create_default_context() if url.startswith("https") else False
