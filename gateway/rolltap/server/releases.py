"""Serves what a store's log of releases says: chooses each conversation's version, and loads its adapter."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from pathlib import Path

from cachetools import TTLCache
from msgspec import structs
from xxhash import xxh3_64_intdigest

from rolltap.chat import Message
from rolltap.config import GatewayConfig
from rolltap.engines import model_files
from rolltap.engines.base import Engine, Generation
from rolltap.engines.policy import RELEASE_PREFIX
from rolltap.engines.releasing import ReleasingEngine
from rolltap.errors import EngineError, EngineUnavailable, RolltapError, SetupError, StoreUnavailable
from rolltap.server.calls import LiveSession
from rolltap.store.catalog import Catalog
from rolltap.store.lease import is_followed
from rolltap.store.objects import local_folder
from rolltap.store.releases import LOG, History, ReleaseLog, Version, version_number
from rolltap.store.trial_calls import TrialCalls
from rolltap.utils.files import atomic_write, make_folder

logger = logging.getLogger("rolltap")

_POLL_SECONDS = 1.0
# An adapter that new conversations no longer get is unloaded after this long without a call.
_IDLE_SECONDS = 600
_LOAD_SECONDS = 60
_UNLOAD_SECONDS = 2
_EXCHANGES_KEPT = 100_000
_EXCHANGE_SECONDS = 24 * 3600


class ServedReleases:
    """Holds one gateway's view of the log. The view moves on once the engines have the new adapters."""

    def __init__(self, config: GatewayConfig) -> None:
        self._config = config
        self._objects = Catalog(config.store).objects
        self._log = ReleaseLog(self._objects)
        self._local = local_folder(config.store, config.journal)
        self._engines: list[ReleasingEngine] = []
        self._used_at: dict[str, float] = {}
        self._same_models: dict[str, bool] = {}
        self._logged: TTLCache[str, bool] = TTLCache(64, ttl=60)
        self._trial_calls: TrialCalls | None = None
        # The versions of keyless conversations, by their latest exchange, since those outlive their sessions.
        self._exchanges: TTLCache[int, int] = TTLCache(_EXCHANGES_KEPT, _EXCHANGE_SECONDS)
        first_text = self._first_text()
        self._is_known = first_text is not None
        self._text = first_text or b""
        self._history = History.decode(self._text, f"{self._objects.url}/{LOG}")
        self._live = self._history.live
        self._canary: Version | None = None
        if obstacle := self._obstacle(self._live):
            raise SetupError(obstacle)

    @property
    def live_name(self) -> str | None:
        return self._live.name if self._text else None

    def on(self, engine: Engine, url: str) -> Engine:
        """Return an engine that is kept in step with the log."""
        self._engines.append(ReleasingEngine(engine, self._config, url, self._folder_of))
        return self._engines[-1]

    def assign(self, session: LiveSession, messages: list[Message], generation: Generation) -> Generation:
        """Give a generation its conversation's version, which changes only if that version is taken back."""
        if not self._text:
            self._require_log()
            return generation
        if session.release is None and session.nodes:
            session.release = version_number(session.nodes[-1].turn.versions[-1].version) or 0
        elif session.release is None and session.opened.anonymous:
            session.release = self._exchanges.get(_latest_exchange(messages))
        version = None if session.release is None else self._history.versions.get(session.release)
        if version is None:
            version = self._for_new(session)
        elif version is not self._canary and (version.state != "released" or self._obstacle(version)):
            version = self._live
        session.release = version.number
        if adapter := adapter_name(version):
            self._used_at[adapter] = time.monotonic()
        return structs.replace(generation, adapter=adapter, version=version.name)

    def note_reply(self, session: LiveSession, messages: list[Message], reply: Message) -> None:
        if session.opened.anonymous and session.is_recorded and self._text and messages:
            self._exchanges[_latest_exchange([*messages[-1:], reply])] = session.release or 0

    def note_call(self, session: LiveSession, *, is_answered: bool) -> None:
        """Count a call that has ended towards the trial, if there is one."""
        if (
            self._trial_calls
            and session.release is not None
            and session.is_recorded
            and not session.spec.is_rollout
        ):
            self._trial_calls.add(f"v{session.release}", is_answered=is_answered)

    async def check(self, mismatch: str | None) -> None:
        """Raise if an engine that is up cannot serve the live release. `mismatch` is what the engines say."""
        self._require_log()
        if mismatch and self._live.number:
            raise EngineError(f"{self._live.name} is not served on its own base model. {mismatch}")
        try:
            await self._load(self._live)
        except SetupError as error:
            raise EngineError(str(error)) from None

    async def keep_up(self) -> None:
        """Follow the log until this is cancelled."""
        while True:
            try:
                await self._catch_up()
            except (RolltapError, OSError) as error:
                self._complain(f"Users stay on {self._live.name}. {error}")
            except Exception:  # The top of the background task, which must keep running.
                logger.exception("Following the releases failed, and will be tried again")
            await asyncio.sleep(_POLL_SECONDS)

    async def _catch_up(self) -> None:
        text = self._text
        try:
            text = await asyncio.to_thread(self._read)
            self._is_known |= not text
        except (StoreUnavailable, OSError) as error:
            self._complain(f"Cannot read the log of releases, so users stay on {self._live.name}. {error}")
        if not text:
            if self._text:
                self._complain(
                    f"The log of releases is gone, so users stay on {self._live.name}. Restore it."
                )
            return
        history = self._history if text == self._text else History.decode(text, f"{self._objects.url}/{LOG}")
        live, canary = history.live, history.candidate
        if not await self._is_ready(live) and (self._is_known or self._obstacle(live)):
            # A release that was rolled back must not be served, even if calls fail for it.
            still = history.versions.get(self._live.number)
            if still and (still.state == "released" or self._obstacle(live)):
                live = still
        if live.number != self._live.number:
            logger.warning("New conversations get the release %s, after %s.", live.name, self._live.name)
        # A withdrawal must not wait for the next candidate to load.
        serving = self._canary and canary and self._canary.number == canary.number
        self._text, self._history, self._live, self._canary = text, history, live, canary if serving else None
        self._is_known = True
        # With no trainer to watch its ratings, a candidate gets no users.
        is_tried = canary and canary.proposed and canary.proposed.share and await self._is_watched()
        self._canary = canary if canary and is_tried and await self._is_ready(canary) else None
        await self._share_counts()
        await self._unload_idle()

    async def _share_counts(self) -> None:
        candidate = self._history.candidate
        adapter = candidate.proposed.adapter if candidate and candidate.proposed else None
        if self._trial_calls and self._trial_calls.adapter == adapter:
            await asyncio.to_thread(self._trial_calls.write, self._objects)
        else:
            self._trial_calls = TrialCalls(adapter) if adapter and self._canary else None

    def _require_log(self) -> None:
        if not self._is_known:
            raise StoreUnavailable(
                f"Cannot read which release is live in {self._config.store}. Retry once it is up."
            )

    async def _is_watched(self) -> bool:
        with suppress(StoreUnavailable, OSError):
            return await asyncio.to_thread(is_followed, self._objects)
        return False

    async def _is_ready(self, version: Version) -> bool:
        try:
            if obstacle := await asyncio.to_thread(self._obstacle, version):
                raise SetupError(obstacle)
            await self._load(version)
        except (EngineError, SetupError, StoreUnavailable) as error:
            self._complain(f"Cannot serve {version.name}. {error}")
            return False
        return True

    async def _load(self, version: Version) -> None:
        async def load(engine: ReleasingEngine, name: str) -> None:
            # An engine that is down gets the adapter when it is back.
            with suppress(EngineUnavailable, TimeoutError):
                await asyncio.wait_for(engine.load(name), _LOAD_SECONDS)

        if name := adapter_name(version):
            self._used_at[name] = time.monotonic()
            await asyncio.gather(*(load(engine, name) for engine in self._engines))

    async def _unload_idle(self) -> None:
        """Unload an adapter that calls no longer need. Another worker that does need it loads it again."""
        now = time.monotonic()
        retired = (
            version
            for version in self._history.versions.values()
            if version not in (self._live, self._canary)
        )
        names = filter(None, map(adapter_name, retired))
        # An earlier gateway may have left one loaded.
        if name := next(
            (name for name in names if now - self._used_at.setdefault(name, now) > _IDLE_SECONDS), None
        ):
            self._used_at[name] = math.inf
            for engine in self._engines:
                with suppress(EngineError, SetupError, TimeoutError):
                    await asyncio.wait_for(engine.admin.unload_adapter(name), _UNLOAD_SECONDS)

    def _for_new(self, session: LiveSession) -> Version:
        canary = self._canary
        if canary is None or canary.proposed is None or session.spec.is_rollout:
            return self._live
        draw = xxh3_64_intdigest(f"{canary.proposed.adapter} {session.id}".encode()) / 2**64
        return canary if draw < canary.proposed.share else self._live

    def _obstacle(self, version: Version) -> str | None:
        """Return why this gateway can never serve a version, or None if it can."""
        if version.proposed is None:
            return None
        store, model = self._config.store, version.proposed.model
        other = f"To serve without releases, give another --store, or run: rolltap rollback {store} v0"
        if not self._config.engine:
            return f"{version.name} in {store} needs an --engine that was started for LoRA. {other}"
        if model not in self._same_models:
            self._same_models[model] = model_files.is_same(model, self._config.model)
        if not self._same_models[model]:
            return f"{version.name} in {store} was trained from {model}, so give that as --model. {other}"
        return None

    async def _folder_of(self, name: str) -> Path:
        return await asyncio.to_thread(
            self._log.adapter_folder, name.removeprefix(RELEASE_PREFIX), self._local
        )

    def _read(self) -> bytes:
        text = self._log.text()
        copy = self._local / LOG
        if self._objects.remote and not (copy.exists() and copy.read_bytes() == text):
            make_folder(self._local, private=True)
            make_folder(copy.parent)
            with atomic_write(copy) as draft:
                draft.write_bytes(text)
        return text

    def _first_text(self) -> bytes | None:
        """Read the log before any call is answered. While S3 is down, the last copy stands in, if any."""
        try:
            return self._read()
        except StoreUnavailable:
            copy = self._local / LOG
            return copy.read_bytes() if copy.exists() else None
        except NotADirectoryError:
            # The store's writer says what is wrong with that path.
            return b""
        except OSError as error:
            raise SetupError(f"Cannot read the log of releases in {self._config.store}: {error}.") from None

    def _complain(self, message: str) -> None:
        if message not in self._logged:
            self._logged[message] = True
            logger.error("%s", message)


def _latest_exchange(messages: list[Message]) -> int:
    """Return a hash of the last reply and of the message before it, or 0 if there is no reply."""
    for index in range(len(messages) - 1, 0, -1):
        if messages[index].role == "assistant":
            return hash((messages[index - 1].content, messages[index].content.strip()))
    return 0


def adapter_name(version: Version) -> str | None:
    """Return the name that engines know a version by, or None for the model as it was given."""
    return RELEASE_PREFIX + version.proposed.adapter if version.proposed else None
