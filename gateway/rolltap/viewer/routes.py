"""The routes under /ui. Whatever takes time is passed on to a process of its own."""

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
# How many tokens are decoded before yielding to other requests: under a millisecond's work.
_PIECES_AT_ONCE = 200


class _Wanted(msgspec.Struct):
    model: str
    tokenizer_digest: str
    ids: Annotated[list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]], msgspec.Meta(max_length=20_000)]


def viewer_routes(
    store: str | Path,
    journal: str | Path | None,
    vocabulary: Callable[[str], Vocabulary],
    require_admin: Callable[[Request], None],
) -> list[Route]:
    """`vocabulary` gets the name of a row's model, in a thread. It and `require_admin` refuse by raising."""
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

    async def pieces(request: Request) -> ViewerResponse:
        try:
            wanted = msgspec.json.decode(await request.body(), type=_Wanted)
        except msgspec.DecodeError as error:
            raise InvalidRequest(f"Cannot read the request: {error}.") from None
        # Otherwise a request could have any model downloaded, or any folder read.
        if (known := await worker.ask("model", {"name": wanted.model})).status != 200:
            return known
        return await _pieces(wanted, await asyncio.to_thread(_matching, vocabulary, wanted))

    return [
        Route("/ui", RedirectResponse("ui/"), methods=["GET"]),
        Route("/ui/api/pieces", guarded(pieces), methods=["POST"]),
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


def _matching(vocabulary: Callable[[str], Vocabulary], wanted: _Wanted) -> Vocabulary:
    hint = f"For text, run `rolltap view STORE --model NAME_OR_DIR` with the tokenizer of {wanted.model}."
    try:
        found = vocabulary(wanted.model)
    except SetupError as error:
        raise InvalidRequest(f"{error} {hint}") from None
    if found.digest != wanted.tokenizer_digest:
        raise InvalidRequest(f"The tokenizer at hand is not the one that made these IDs. {hint}")
    return found


async def _pieces(wanted: _Wanted, vocabulary: Vocabulary) -> ViewerResponse:
    """A piece may be part of a character, so each byte goes as the character of its number."""
    pieces: list[str] = []
    for start in range(0, len(wanted.ids), _PIECES_AT_ONCE):
        some = wanted.ids[start : start + _PIECES_AT_ONCE]
        pieces += [vocabulary.pieces[token_id].decode("latin-1") for token_id in some]
        await asyncio.sleep(0)
    # Some tokenizers add `<think>` and the like without calling them special.
    added = {token_id for text, token_id in vocabulary.added.items() if text.strip()}
    return ViewerResponse.of({"pieces": pieces, "special": list(added.intersection(wanted.ids))})
