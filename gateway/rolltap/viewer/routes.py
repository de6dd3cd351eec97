"""Serves the routes under /ui, and passes slow work to a worker process."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from rolltap.errors import InvalidRequest, RolltapError, SetupError
from rolltap.templates.vocabulary import Vocabulary
from rolltap.viewer.worker_client import ViewerResponse, WorkerClient

Endpoint = Callable[[Request], Awaitable[Response]]

_STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # With no trusted type allowed, the browser itself refuses to parse a string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
# Decoding this many tokens takes under a millisecond. Then other requests get their turn.
_PIECES_AT_ONCE = 200


class _PiecesRequest(msgspec.Struct):
    model: str
    tokenizer_digest: str
    ids: Annotated[list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]], msgspec.Meta(max_length=20_000)]


def viewer_routes(
    store: str | Path,
    journal: str | Path | None,
    vocabulary: Callable[[str], Vocabulary],
    require_admin: Callable[[Request], None],
    *,
    takes_ratings: bool = True,
) -> list[Route]:
    """Return the viewer's routes.

    `vocabulary` is called in a thread with the name of a row's model. It and `require_admin` refuse by
    raising. `takes_ratings` says whether a gateway's own routes are served beside these.
    """
    worker = WorkerClient(store, journal)

    def guarded(answer: Callable[[Request], Awaitable[ViewerResponse]]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            try:
                require_admin(request)
                status, media_type, body = await answer(request)
            except RolltapError as error:
                status, media_type, body = ViewerResponse.of_error(error)
            return Response(body, status, _HEADERS, media_type)

        return endpoint

    async def data(request: Request) -> ViewerResponse:
        return await worker.ask(request.path_params["name"], dict(request.query_params))

    async def server(request: Request) -> ViewerResponse:
        return ViewerResponse.of({"takes_ratings": takes_ratings})

    async def pieces(request: Request) -> ViewerResponse:
        try:
            pieces_request = msgspec.json.decode(await request.body(), type=_PiecesRequest)
        except msgspec.DecodeError as error:
            raise InvalidRequest(f"Cannot read the request: {error}.") from None
        # Otherwise a request could have any model downloaded, or any folder read.
        if (known := await worker.ask("model", {"name": pieces_request.model})).status != 200:
            return known
        return await _pieces(pieces_request, await asyncio.to_thread(_matching, vocabulary, pieces_request))

    return [
        Route("/ui", RedirectResponse("ui/"), methods=["GET"]),
        Route("/ui/api/pieces", guarded(pieces), methods=["POST"]),
        Route("/ui/api/server", guarded(server)),
        Route("/ui/api/{name}", guarded(data)),
        Route("/ui/", _static),
        Route("/ui/{name}", _static),
    ]


async def _static(request: Request) -> Response:
    return await asyncio.to_thread(_file, request.path_params.get("name", "index.html"))


def _file(name: str) -> Response:
    for path in _STATIC.iterdir():
        if path.name == name:
            return Response(path.read_bytes(), 200, _HEADERS, _MEDIA_TYPES.get(path.suffix))
    return Response("The viewer has no such file. It starts at /ui.", 404, _HEADERS, "text/plain")


def _matching(vocabulary: Callable[[str], Vocabulary], request: _PiecesRequest) -> Vocabulary:
    hint = f"For text, run `rolltap view STORE --model NAME_OR_DIR` with the tokenizer of {request.model}."
    try:
        loaded = vocabulary(request.model)
    except SetupError as error:
        raise InvalidRequest(f"{error} {hint}") from None
    if loaded.digest != request.tokenizer_digest:
        raise InvalidRequest(f"The tokenizer at hand is not the one that made these IDs. {hint}")
    return loaded


async def _pieces(request: _PiecesRequest, vocabulary: Vocabulary) -> ViewerResponse:
    """Return each token's bytes as Latin-1 text, because a token may be part of a character."""
    pieces: list[str] = []
    for start in range(0, len(request.ids), _PIECES_AT_ONCE):
        batch = request.ids[start : start + _PIECES_AT_ONCE]
        pieces += [vocabulary.pieces[token_id].decode("latin-1") for token_id in batch]
        await asyncio.sleep(0)
    # Some tokenizers add `<think>` and the like without calling them special.
    added = {token_id for text, token_id in vocabulary.added.items() if text.strip()}
    return ViewerResponse.of({"pieces": pieces, "special": list(added.intersection(request.ids))})
