"""Defines the routes that trainers and operators call."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from urllib.parse import quote

import msgspec
import pyarrow as pa
from prometheus_client import generate_latest
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from rolltap.errors import InvalidReward
from rolltap.protocols.base import check_nesting, decode_json
from rolltap.server.backend import Backend
from rolltap.server.forwarding import held_elsewhere
from rolltap.server.keys import Keys
from rolltap.sessions.records import Outcome, PostedReward, Rating, SessionHandle, SessionSpec, ToForget
from rolltap.sessions.rewards import check_size, reply_named
from rolltap.store.images import read_recent_image
from rolltap.store.rows import to_batches
from rolltap.vision.image_files import plain_format

# Tells routers which sessions a gateway has that they would look for elsewhere.
MISROUTED_PATH = "/internal/misrouted"

Endpoint = Callable[[Request], Awaitable[Response]]

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_SPEC = msgspec.json.Decoder(SessionSpec)
_REWARD = msgspec.json.Decoder(PostedReward)
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_TO_FORGET = msgspec.json.Decoder(ToForget)
_OUTCOME = msgspec.json.Decoder(Outcome)


class ControlRoutes:
    def __init__(self, backend: Backend, keys: Keys) -> None:
        self._backend = backend
        self._registry = backend.registry
        self._keys = keys

    def routes(self) -> list[Route]:
        guarded = [
            ("POST", "/sessions", self._open),
            ("POST", "/sessions/{id}/finish", self._finish),
            ("POST", "/sessions/{id}/reward", self._reward),
            ("GET", "/sessions/{id}", self._summary),
            ("GET", "/sessions/{id}/rows", self._rows),
            ("DELETE", "/sessions/{id}", self._discard),
            ("GET", "/images/{digest}", self._image),
            ("POST", "/flush", self._flush),
            ("POST", "/forget", self._forget),
            ("GET", "/metrics", self._metrics),
            ("GET", MISROUTED_PATH, self._misrouted),
        ]
        return [
            *(Route(path, self._for_admin(endpoint), methods=[method]) for method, path, endpoint in guarded),
            Route("/healthz", self._health),
            Route("/readyz", self._readiness),
        ]

    def _for_admin(self, endpoint: Endpoint) -> Endpoint:
        async def guarded(request: Request) -> Response:
            self._keys.require_admin(request)
            elsewhere = await held_elsewhere(self._backend, request.path_params.get("id"), request)
            return elsewhere or await endpoint(request)

        return guarded

    async def _open(self, request: Request) -> Response:
        spec = decode_json(await request.body() or b"{}", _SPEC)
        check_nesting(spec.metadata)
        if elsewhere := await held_elsewhere(self._backend, spec.session_id, request):
            return elsewhere
        session = self._registry.open(spec)
        key = self._keys.mint(session.id)
        return _json(SessionHandle(session.id, key, f"{request.base_url}sessions/{quote(key)}/v1"))

    async def _finish(self, request: Request) -> Response:
        outcome = decode_json(await request.body() or b"{}", _OUTCOME)
        check_nesting(outcome.metadata)
        check_size(outcome)
        return _json(await self._backend.finish(request.path_params["id"], outcome))

    async def _reward(self, request: Request) -> Response:
        body = await request.body() or b"{}"
        reward = decode_json(body, _REWARD)
        check_size(reward)
        name = request.path_params["id"]
        session_id = await self._registry.session_named(name)
        if elsewhere := await held_elsewhere(self._backend, session_id, request):
            return elsewhere
        rating = None
        # A `reward` of null takes a rating back, and one that is left out leaves it alone.
        if name != session_id and (reply_id := reply_named(name)) and "reward" in decode_json(body, _FIELDS):
            rating = Rating(reply_id, reward.reward, reward.choice)
            reward = msgspec.structs.replace(reward, reward=None)
        elif reward.choice is not None:
            raise InvalidReward(
                "`choice` is for a rating. Post it to a reply's ID, with a `reward`.", param="choice"
            )
        elif reward == PostedReward(cause=reward.cause):
            raise InvalidReward('This would change nothing. Send {"reward": NUMBER}.', param="reward")
        await self._registry.reward(session_id, reward, rating)
        return _json({"session_id": session_id})

    async def _summary(self, request: Request) -> Response:
        return _json(await self._registry.summary(request.path_params["id"]))

    async def _rows(self, request: Request) -> Response:
        session_id = request.path_params["id"]
        store = self._backend.store
        if table := await store.shard_rows(session_id):
            stream = _arrow_stream(table.schema, table.to_batches())
        else:
            stream = _arrow_stream(store.schema, to_batches([self._registry.in_memory(session_id)]))
        # Starlette runs the iterator on a thread.
        return StreamingResponse(stream, media_type="application/vnd.apache.arrow.stream")

    async def _image(self, request: Request) -> Response:
        folder, store = self._backend.store.path, self._backend.config.store
        data = await asyncio.to_thread(read_recent_image, folder, store, request.path_params["digest"])
        return Response(data, media_type=f"image/{plain_format(data)}")

    async def _discard(self, request: Request) -> Response:
        self._registry.discard(request.path_params["id"])
        return _json({"session_id": request.path_params["id"], "discarded": True})

    async def _flush(self, request: Request) -> Response:
        return _json({"shards": await self._backend.store.flush()})

    async def _forget(self, request: Request) -> Response:
        wanted = decode_json(await request.body() or b"{}", _TO_FORGET)
        return _json(await self._backend.upkeep.forget(wanted.user, wanted.session_id))

    async def _misrouted(self, request: Request) -> Response:
        return _json(self._registry.misrouted())

    async def _metrics(self, request: Request) -> Response:
        return Response(
            generate_latest(self._backend.metrics.registry), media_type="text/plain; version=0.0.4"
        )

    async def _health(self, request: Request) -> Response:
        return _json({"status": "ok", "paused_seconds": self._backend.paused_seconds()})

    async def _readiness(self, request: Request) -> Response:
        backend = self._backend
        return _json({"status": "ok", "model": backend.config.model} | await backend.readiness())


def _arrow_stream(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    yield schema.serialize().to_pybytes()
    for batch in batches:
        yield batch.serialize().to_pybytes()
    yield _END_OF_STREAM


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
