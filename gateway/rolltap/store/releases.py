"""Keeps a store's log of releases, which alone decides the weights that an app's users get.

releases/log.jsonl          the events, oldest first
releases/vN-TOKEN/          a version's adapter, which is deleted unless the version is released
releases/lessons/N.json     what version N learned that its parent had not
"""

import secrets
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from rolltap.errors import SetupError
from rolltap.store import trial_calls
from rolltap.store.evidence import Evidence, HeldOut
from rolltap.store.lessons import Lesson, session_digest
from rolltap.store.objects import Objects
from rolltap.utils.files import atomic_write, make_folder, sync
from rolltap.utils.json import Json

FOLDER = "releases"
LOG = f"{FOLDER}/log.jsonl"

State = Literal["candidate", "released", "refused", "dropped", "rolled back"]


class _Event(Struct, frozen=True, kw_only=True, tag_field="event", omit_defaults=True):
    version: int
    at: float = msgspec.field(default_factory=time.time)


class Proposed(_Event, frozen=True, kw_only=True, tag="proposed"):
    # The adapter's folder in `releases/`. No two adapters ever have the same name.
    adapter: str
    # The trainer's --model, which is what version 0 stands for.
    model: str
    # The version that these weights were trained from.
    parent: int
    run_id: str
    step: int
    # The share of new conversations that the candidate gets. It is 0 for one that is validated.
    share: float


class Validated(_Event, frozen=True, kw_only=True, tag="validated"):
    # A digest of the tasks and of their scoring. Only results with the same one can be compared.
    validation: str
    evidence: Evidence
    held_out: HeldOut


class Judged(_Event, frozen=True, kw_only=True, tag="judged"):
    # A candidate is dropped if its trainer stops before it has been judged.
    state: Literal["released", "refused", "dropped"]
    reason: str
    evidence: Evidence | None = None
    # The version that it was compared with, and that version's evidence.
    rival: int | None = None
    rival_evidence: Evidence | None = None


class RolledBack(_Event, frozen=True, kw_only=True, tag="rolled_back"):
    """This version is live again."""


Event = Proposed | Validated | Judged | RolledBack
_decode_lines = msgspec.json.Decoder(Event).decode_lines


@dataclass(eq=False)
class Version:
    number: int
    state: State
    # This is None for version 0, the model without a trained adapter.
    proposed: Proposed | None = None
    judged: Judged | None = None
    validations: dict[str, Evidence] = field(default_factory=dict)
    held_out: dict[str, HeldOut] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """Return the name that rows give this version."""
        return f"v{self.number}"

    @property
    def was_released(self) -> bool:
        return self.state in ("released", "rolled back")


def version_number(name: str | None) -> int | None:
    """Return the number of the version that has this name, or None if it is no name of a release."""
    return int(name[1:]) if name and name[0] == "v" and name[1:].isdecimal() and len(name) < 20 else None


class History:
    """A history is the state that a log's events add up to."""

    def __init__(self, events: list[Event]) -> None:
        self.events = events
        self.live = Version(0, "released")
        self.versions = {0: self.live}
        self.candidate: Version | None = None
        self.rollbacks = 0
        for event in events:
            self._apply(event)

    @classmethod
    def decode(cls, data: bytes, where: str) -> "History":
        try:
            return cls(_decode_lines(data))
        except (msgspec.DecodeError, UnicodeDecodeError, KeyError) as error:
            raise SetupError(f"Cannot read the log of releases {where}: {error}. Restore it.") from None

    def releases(self) -> list[Version]:
        """Return the versions that have been released and not rolled back, oldest first."""
        return [version for version in self.versions.values() if version.state == "released"]

    def before_live(self) -> Version | None:
        return next((version for version in self.releases()[::-1] if version.number < self.live.number), None)

    def described(self, served: dict[str, Evidence]) -> list[Json]:
        """Return each version with its evidence, and with its users' ratings from `served`."""
        return [
            {
                "version": version.name,
                "state": "live" if version is self.live else version.state,
                "proposed": version.proposed,
                "judged": version.judged,
                "validations": version.validations,
                "users": served.get(version.name),
            }
            for version in self.versions.values()
        ]

    def _apply(self, event: Event) -> None:
        if isinstance(event, Proposed):
            self.candidate = self.versions[event.version] = Version(event.version, "candidate", event)
            return
        version = self.versions[event.version]
        match event:
            case Validated():
                version.validations[event.validation] = event.evidence
                version.held_out[event.validation] = event.held_out
            case Judged():
                version.state, version.judged, self.candidate = event.state, event, None
                self.live = version if event.state == "released" else self.live
            case RolledBack():
                for later in self.releases():
                    later.state = "rolled back" if later.number > version.number else "released"
                version.state, self.live = "released", version
                self.rollbacks += 1


class ReleaseLog:
    """Reads and adds to the log. Each change is atomic, whichever processes share the store."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._where = f"{objects.url}/{LOG}"

    def text(self) -> bytes:
        try:
            return self._objects.get(LOG)
        except FileNotFoundError:
            return b""

    def read(self) -> History:
        return History.decode(self.text(), self._where)

    def add(self, choose: Callable[[History], list[Event]]) -> History:
        """Append the events that `choose` gives for the log as it then is, and return the new history."""
        written = b""

        def change(old: bytes | None) -> bytes:
            nonlocal written
            # S3 may have taken a write whose answer was lost.
            if not (written and old and old.startswith(written)):
                events = choose(History.decode(old or b"", self._where))
                written = (old or b"") + msgspec.json.Encoder().encode_lines(events)
                # A log that cannot be read would stop every gateway from starting.
                History.decode(written, self._where)
                return written
            return old

        self._objects.update(LOG, change)
        return History.decode(written, self._where)

    def upload(self, number: int, adapter: Path, lessons: list[Lesson]) -> str:
        """Make a coming version's adapter and lessons durable, and return the adapter's name."""
        name = f"v{number}-{secrets.token_hex(4)}"
        for path in adapter.iterdir():
            sync(path)
            self._objects.put(f"{FOLDER}/{name}/{path.name}", path)
        self._objects.put(_lessons_key(number), msgspec.json.encode(lessons))
        return name

    def adapter_folder(self, adapter: str, local: Path) -> Path:
        """Return an adapter's folder on this machine. One on S3 is copied to `local` first."""
        if not self._objects.remote:
            return Path(self._objects.url, FOLDER, adapter)
        folder = local.absolute() / FOLDER / adapter
        if not (is_whole := folder / ".whole").exists():
            make_folder(folder)
            for name in (names := self._objects.names(f"{FOLDER}/{adapter}")):
                with atomic_write(folder / name) as draft:
                    draft.write_bytes(self._objects.get(f"{FOLDER}/{adapter}/{name}"))
            if names:
                is_whole.touch()
        return folder

    def delete_unreleased(self, history: History) -> None:
        """Delete ended trials' counts, and the adapters that no user will get, also a killed trainer's."""
        kept = {
            version.proposed.adapter
            for version in history.versions.values()
            if version.proposed and (version.was_released or version is history.candidate)
        }
        if history.candidate is None:
            self._objects.delete(list(self._objects.entries(trial_calls.FOLDER)))
        for name in set(self._objects.names(FOLDER)) - kept:
            if version_number(name.partition("-")[0]):
                self._objects.delete(list(self._objects.entries(f"{FOLDER}/{name}")))
                if not self._objects.remote:
                    with suppress(OSError):
                        Path(self._objects.url, FOLDER, name).rmdir()

    def lessons(self, version: Version) -> list[Lesson]:
        if not version.number:
            return []
        return msgspec.json.decode(self._objects.get(_lessons_key(version.number)), type=list[Lesson])

    def first_to_learn(self, session_ids: Collection[str]) -> Version | None:
        """Return the first release whose weights had learned from any of these sessions."""
        digests = set(map(session_digest, session_ids))
        taught: set[int] = set()
        for version in self.read().versions.values():
            if version.proposed and (
                version.proposed.parent in taught
                or any(lesson.session in digests for lesson in self.lessons(version))
            ):
                if version.was_released:
                    return version
                taught.add(version.number)
        return None

    def roll_back(self, number: int | None) -> History:
        """Make an earlier release live, by default the one before the live one, and end any trial."""

        def choose(history: History) -> list[Event]:
            target = history.before_live() if number is None else history.versions.get(number)
            if number is None and target is None:
                raise SetupError("Nothing is released but v0, the model as it was given, which is live.")
            if target is None or not target.was_released:
                names = ", ".join(other.name for other in history.versions.values() if other.was_released)
                raise SetupError(f"v{number} has never been released. Choose from: {names}.")
            ended: list[Event] = []
            if history.candidate:
                reason = f"{target.name} was made live during its trial."
                ended = [Judged(version=history.candidate.number, state="refused", reason=reason)]
            return [*ended, RolledBack(version=target.number)]

        return self.add(choose)


def _lessons_key(number: int) -> str:
    return f"{FOLDER}/lessons/{number}.json"
