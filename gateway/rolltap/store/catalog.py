"""Finds a store's shards without listing them all, while writers add them and merges replace them.

    shards/WRITER-N.arrow, shards/WRITER-FIRST-LAST.arrow
    index/steps/STEP/WRITER-N   empty: that shard, or the one that has replaced it, has rows of this step
    index/heads/WRITER-N        empty: the writer has published every number up to this one
    index/catalog.json          the merged shards
    abandoned/RUN.json          the sessions of steps that a run sampled again after resuming

Readers take no lock. A shard is deleted only once the catalog names a wider one with its rows, so whoever
misses a shard finds its replacement by reading the catalog afterwards.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from rolltap.errors import SetupError, missing_extra
from rolltap.store.objects import Folder, ObjectReplaced, Objects, T, on_s3
from rolltap.store.rows import FORMAT_VERSION
from rolltap.store.shards import SUFFIX, Shard, ShardFile, outermost

# A position maps each writer to the last of its shard numbers that has been read.
Position = dict[str, int]

_CATALOG = "index/catalog.json"
_HEADS = "index/heads"
_STEPS = "index/steps"
# A reader this many shards behind lists the store: many may be pruned, and trying each costs more.
_FAR_BEHIND = 1000
_ABANDONED = "abandoned"


class _Version(msgspec.Struct):
    format_version: int


class Merged(_Version):
    """The catalog file lists the first and last number of each writer's merged shards, in order."""

    writers: dict[str, list[tuple[int, int]]] = {}

    @classmethod
    def of(cls, shards: Iterable[Shard]) -> "Merged":
        self = cls(FORMAT_VERSION)
        for shard in outermost(shards):
            self.writers.setdefault(shard.writer, []).append((shard.first, shard.last))
        return self

    def shards(self) -> list[Shard]:
        return [Shard(writer, *span) for writer, spans in self.writers.items() for span in spans]

    def holding(self, shard: Shard) -> Shard:
        """Return the merged shard that has replaced `shard`, or else `shard` itself."""
        spans = self.writers.get(shard.writer, [])
        index = bisect_right(spans, shard.first, key=lambda span: span[0])
        return (
            Shard(shard.writer, *spans[index - 1]) if index and spans[index - 1][1] >= shard.last else shard
        )


class Catalog:
    def __init__(self, store: str | Path) -> None:
        self.objects = _bucket(str(store)) if on_s3(store) else Folder(Path(store))

    @classmethod
    def existing(cls, store: str | Path) -> "Catalog":
        self = cls(store)
        if not self.exists():
            raise SetupError(f"{store} is not a Rolltap store: it has no shards. Give what --store was.")
        return self

    def exists(self) -> bool:
        return self.objects.has("shards") or self.objects.has("index")

    def merged(self) -> Merged | None:
        """Return the merged shards, or None if the store has no index, as after copying only shards."""
        try:
            return self._decode(self.objects.get(_CATALOG))
        except FileNotFoundError:
            return None

    def files(self) -> list[Shard]:
        """List the shard files, including any that a merge has replaced but not yet deleted."""
        return [Shard.named(name) for name in self.objects.names("shards") if name.endswith(SUFFIX)]

    def shards(self, steps: Collection[int] | None = None) -> list[Shard]:
        """Return the shards to `walk` for every row, or for at least the rows of `steps`."""
        if steps is not None and self.merged():
            return [shard for marked in self.objects.map(self.marked, steps) for shard in marked]
        listed = self.files()
        merged = self.merged()
        return outermost([*listed, *(merged.shards() if merged else ())])

    def marked(self, step: int) -> list[Shard]:
        return [Shard.named(name) for name in self.objects.names(f"{_STEPS}/{step}")]

    def heads(self) -> Position:
        return latest(map(Shard.named, self.objects.names(_HEADS)))

    def between(self, seen: Position, heads: Position) -> list[Shard]:
        """Return the shards to `walk` for the rows that writers have added since `seen`."""
        ahead = {writer: last for writer, last in heads.items() if last > seen.get(writer, -1)}
        if sum(last - seen.get(writer, 0) for writer, last in ahead.items()) > _FAR_BEHIND:
            return [shard for shard in self.shards() if shard.first <= ahead.get(shard.writer, -1)]
        return [
            Shard(writer, number, number)
            for writer, last in ahead.items()
            for number in range(seen.get(writer, 0) + 1 if last else 0, last + 1)
        ]

    def walk(
        self, shards: Iterable[Shard], read: Callable[[Shard], T], seen: Position | None = None
    ) -> Iterator[tuple[Shard, int, T]]:
        """Read `shards`, or the merged shards that replaced them, starting after the position `seen`.

        Yield each shard, how many of its numbers were read before, and the result of `read`. Pruned shards
        are left out.
        """

        def attempt(shard: Shard) -> tuple[Shard, T] | None:
            while True:
                try:
                    return shard, read(shard)
                except ObjectReplaced:
                    continue
                except FileNotFoundError:
                    merged = self.merged()
                    if not merged or (wider := merged.holding(shard)) == shard:
                        return None
                    shard = wider

        position = dict(seen or {})
        if not (shards := list(shards)):
            return
        if merged := self.merged():
            shards = [merged.holding(shard) for shard in shards]
        unread = (shard for shard in outermost(shards) if shard.last > position.get(shard.writer, -1))
        for shard, value in filter(None, self.objects.map(attempt, unread)):
            if shard.last > (last := position.get(shard.writer, -1)):
                position[shard.writer] = shard.last
                yield shard, max(0, last + 1 - shard.first), value

    def load(self, shard: Shard) -> ShardFile:
        return ShardFile(self.objects.load(key_of(shard)), self.where(shard))

    def peek(self, shard: Shard) -> ShardFile:
        """Open a shard without downloading all of it, to read its receipts or a few columns."""
        return ShardFile(self.objects.open(key_of(shard)), self.where(shard))

    def where(self, shard: Shard) -> str:
        return f"{self.objects.url}/{key_of(shard)}"

    def publish(self, shard: Shard, path: Path, steps: Iterable[int]) -> None:
        """Add a writer's next shard to the store. This is safe to repeat after a failure."""
        self._mark(shard, steps)
        self.objects.put(key_of(shard), path)
        self.objects.put(f"{_HEADS}/{shard.stem}", b"")
        if shard.first > 1:
            self.objects.delete([f"{_HEADS}/{Shard(shard.writer, shard.first - 1, shard.first - 1).stem}"])

    def unmarked(self, shards: Iterable[Shard]) -> Iterator[tuple[Shard, list[int]]]:
        """Yield the shards that a read by step would miss, each with the steps whose markers are missing."""
        marks = cache(lambda step: sorted(self.marked(step)))
        for shard, _, steps in self.walk(shards, lambda shard: steps_of(self.peek(shard).columns(["step"]))):
            if missing := [step for step in steps if not _any_within(shard, marks(step))]:
                # A merge may have replaced the shard meanwhile, and dropped its markers.
                merged = self.merged()
                if not merged or merged.holding(shard) == shard:
                    yield shard, missing

    def index_copied(self) -> None:
        """Index the shards that were copied in, in whatever order."""
        shards = self.shards()
        heads = self.heads()
        for shard, steps in self.unmarked(shards):
            self._mark(shard, steps)
        ahead = {writer: last for writer, last in latest(shards).items() if last > heads.get(writer, -1)}
        for writer, last in ahead.items():
            self.objects.put(f"{_HEADS}/{Shard(writer, last, last).stem}", b"")
        self.forget({writer: heads[writer] for writer in ahead if writer in heads})
        self.record(add=[shard for shard in shards if shard.first < shard.last and shard.writer in ahead])

    def record(self, *, add: Collection[Shard] = (), drop: Collection[Shard] = ()) -> None:
        """Change the list of merged shards."""

        def change(old: bytes | None) -> bytes:
            known = self._decode(old).shards() if old else []
            return msgspec.json.encode(Merged.of({*known, *add}.difference(drop)))

        self.objects.update(_CATALOG, change)

    def unmark(self, step: int, shards: Iterable[Shard]) -> None:
        self.objects.delete(f"{_STEPS}/{step}/{shard.stem}" for shard in shards)

    def forget(self, writers: Position) -> None:
        """Delete these writers' heads. A running writer makes a new head with its next shard."""
        self.objects.delete(f"{_HEADS}/{Shard(writer, last, last).stem}" for writer, last in writers.items())

    def _mark(self, shard: Shard, steps: Iterable[int]) -> None:
        for step in steps:
            self.objects.put(f"{_STEPS}/{step}/{shard.stem}", b"")

    def _decode(self, data: bytes) -> Merged:
        where = f"{self.objects.url}/{_CATALOG}"
        try:
            if (version := msgspec.json.decode(data, type=_Version).format_version) > FORMAT_VERSION:
                raise SetupError(f"{where} has format version {version}, which is too new. Upgrade Rolltap.")
            return msgspec.json.decode(data, type=Merged)
        except msgspec.DecodeError as error:
            raise SetupError(
                f"{where} is damaged ({error}). Delete the index folder, and `rolltap merge` will rebuild it."
            ) from None


def _any_within(shard: Shard, ordered: list[Shard]) -> bool:
    index = bisect_left(ordered, Shard(shard.writer, shard.first, 0))
    return (
        index < len(ordered) and ordered[index].writer == shard.writer and ordered[index].first <= shard.last
    )


def key_of(shard: Shard) -> str:
    return f"shards/{shard.name}"


def latest(shards: Iterable[Shard]) -> Position:
    return {shard.writer: shard.last for shard in sorted(shards, key=lambda shard: shard.last)}


def steps_of(rows: pa.Table) -> list[int]:
    steps: list[int] = rows["step"].unique().drop_null().to_pylist()
    return steps


def images_of(rows: pa.Table) -> set[str]:
    if "images" not in rows.schema.names:
        return set()
    return set(pc.struct_field(pc.list_flatten(rows["images"]), "digest").to_pylist())


def _bucket(url: str) -> Objects:
    try:
        from rolltap.store.s3 import Bucket
    except ModuleNotFoundError:
        raise missing_extra("aws", "A store on S3") from None
    return Bucket(url)


def abandon(objects: Objects, run_id: str, session_ids: Collection[str]) -> None:
    def add(old: bytes | None) -> bytes:
        return msgspec.json.encode(sorted({*_decoded(old or b"[]"), *session_ids}))

    if session_ids:
        objects.update(f"{_ABANDONED}/{run_id}.json", add)


def unabandon(objects: Objects, session_ids: Collection[str]) -> None:
    """Take sessions that have no rows any more off the runs' lists."""

    def remove(old: bytes | None) -> bytes:
        return msgspec.json.encode([name for name in _decoded(old or b"[]") if name not in session_ids])

    for key in (f"{_ABANDONED}/{name}" for name in objects.names(_ABANDONED) if name.endswith(".json")):
        if any(name in session_ids for name in _decoded(objects.get(key))):
            objects.update(key, remove)


def abandoned(objects: Objects, run_ids: Collection[str] | None = None) -> list[str]:
    """Return the sessions that these runs, or all runs, abandoned by resuming from an earlier step."""
    names = [name for name in objects.names(_ABANDONED) if name.endswith(".json")]
    wanted = [name for name in names if run_ids is None or name.removesuffix(".json") in run_ids]
    return [session_id for name in wanted for session_id in _decoded(objects.get(f"{_ABANDONED}/{name}"))]


def _decoded(data: bytes) -> list[str]:
    return msgspec.json.decode(data, type=list[str])
