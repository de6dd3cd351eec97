"""This module fetches or decodes a request's images, stores each once, and loads them for the engine."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import numpy as np
from cachetools import LRUCache
from msgspec import structs
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from rolltap.chat import ChatRequest, Image, ImageSpan, ShownImage
from rolltap.config import GatewayConfig
from rolltap.errors import EngineError, ImageNotFound, InvalidRequest, StoreUnavailable, UnsupportedParameter
from rolltap.store.images import digest_of, read_image, renew_image, write_image
from rolltap.templates.template import Template
from rolltap.vision import image_files
from rolltap.vision.image_files import BadImage
from rolltap.vision.processor import load_processor
from rolltap.vision.prompts import Vision, no_images

# The size limit is for each image, and the time limit is for all of a request's images together.
FETCH_BYTES = 20 << 20
FETCH_SECONDS = 30
_DIGEST_CACHE_SIZE = 65_536


class Images:
    def __init__(self, template: Template, store: Path, config: GatewayConfig) -> None:
        self._template = template
        self._store = store
        self._config = config
        # Agents resend every image with each request. Its digest is cached by a hash, so it is decoded once.
        self._digests: LRUCache[bytes, str] = LRUCache(_DIGEST_CACHE_SIZE)
        # How many times the running calls show each image, and the bytes of those that are not stored.
        self._uses: Counter[str] = Counter()
        self._unstored: dict[str, bytes] = {}
        self._vision: Vision | None = None
        self._loading = asyncio.Lock()

    async def vision(self) -> Vision:
        """Load the processor when the first image arrives, so that a text-only gateway never pays for it."""
        async with self._loading:
            if self._vision is None:
                model = self._config.model
                renderer = self._template.renderer
                if reason := await asyncio.to_thread(no_images, model, renderer):
                    raise UnsupportedParameter("image", reason)
                self._vision = Vision(renderer, load_processor(model), self._read)
            return self._vision

    async def resolve(self, request: ChatRequest) -> ChatRequest:
        """Store the request's images, and return the request with each image named by its digest.

        Those of a call that is not recorded stay in memory. Call `release` with the result afterwards.
        """
        await self.vision()
        used: list[str] = []
        with ExitStack() as on_failure:
            on_failure.callback(self._release, used)
            request = await self._resolve(request, used)
            on_failure.pop_all()
        return request

    def release(self, request: ChatRequest) -> None:
        if self._uses:
            self._release(image.digest for message in request.messages for image in message.images)

    def in_use(self) -> set[str]:
        return set(self._uses)

    def _release(self, digests: Iterable[str]) -> None:
        for digest in digests:
            self._uses[digest] -= 1
            if not self._uses[digest]:
                del self._uses[digest]
                self._unstored.pop(digest, None)

    def _read(self, digest: str) -> bytes:
        return self._unstored.get(digest) or read_image(self._store, digest)

    async def _resolve(self, request: ChatRequest, used: list[str]) -> ChatRequest:
        messages = list(request.messages)
        deadline = asyncio.get_running_loop().time() + FETCH_SECONDS
        for index, message in enumerate(messages):
            if not message.images:
                continue
            if message.role not in ("user", "tool"):
                raise InvalidRequest(
                    f"Images go in user messages and tool results, not in a message of role {message.role}.",
                    param="messages",
                )
            images = []
            try:
                for image in message.images:
                    used.append(digest := await self._digest(image, deadline, request.is_recorded))
                    self._uses[digest] += 1
                    images.append(Image("", digest, image.at))
            except BadImage as error:
                raise InvalidRequest(
                    f"An image in message {index + 1} cannot be used: {error}.", param="messages"
                ) from None
            messages[index] = structs.replace(message, images=tuple(images))
        return structs.replace(request, messages=messages)

    async def load(self, ids: NDArray[np.int32], spans: tuple[ImageSpan, ...]) -> tuple[ShownImage, ...]:
        """Read a prompt's images from the store, in the form that an engine takes."""
        processor = (await self.vision()).processor
        if _occurs_outside(ids, spans, processor.placeholder_id):
            raise InvalidRequest(
                "An earlier reply holds the model's image placeholder with no image behind it, so this "
                "conversation cannot take images. Start a new one.",
                param="messages",
            )

        def shown(span: ImageSpan) -> ShownImage:
            stand_in = processor.stand_in(ids[span.start : span.end])
            return ShownImage(span.digest, span.start, span.end, self._read(span.digest), stand_in)

        try:
            return await asyncio.to_thread(lambda: tuple(map(shown, spans)))
        except ImageNotFound as error:
            raise StoreUnavailable(str(error)) from None

    async def check_reply(self, ids: list[int]) -> None:
        if (await self.vision()).processor.placeholder_id in ids:
            raise EngineError(
                "The model sampled its image placeholder, which no trainer can tell from an image's. "
                "The turn was not recorded: retry the call."
            )

    async def _digest(self, image: Image, deadline: float, is_recorded: bool) -> str:
        if image.digest:
            return image.digest
        keep = self._store_once if is_recorded else self._hold
        if not image_files.is_data_url(image.url):
            # A URL is fetched each time, because its content can change.
            data = await self._fetch(image.url, deadline)
            return await keep(xxh3_128_digest(data), lambda: data)
        return await keep(xxh3_128_digest(image.url.encode()), lambda: image_files.from_data_url(image.url))

    async def _hold(self, key: bytes, read: Callable[[], bytes]) -> str:
        if (digest := self._digests.get(key)) and renew_image(self._store, digest):
            return digest
        data = await asyncio.to_thread(lambda: image_files.plain(read()))
        self._unstored[digest := digest_of(data)] = data
        return digest

    async def _store_once(self, key: bytes, read: Callable[[], bytes]) -> str:
        digest = self._digests.get(key)
        if digest is None or not renew_image(self._store, digest):
            digest = await asyncio.to_thread(lambda: write_image(self._store, image_files.plain(read())))
            self._digests[key] = digest
        return digest

    async def _fetch(self, url: str, deadline: float) -> bytes:
        if not url.lower().startswith(("http://", "https://")):
            raise BadImage(f"{url!r:.60} is not a data, http or https URL")
        if not self._config.fetch_images:
            raise UnsupportedParameter(
                "image", "this gateway fetches no URLs. Send a data URL, or serve with --fetch-images"
            )
        data = bytearray()
        try:
            async with asyncio.timeout_at(deadline), aiohttp.request("GET", url, max_redirects=5) as response:
                if response.status != 200:
                    raise BadImage(f"its URL answered {response.status}")
                async for part in response.content.iter_any():
                    data += part
                    if len(data) > FETCH_BYTES:
                        raise BadImage(f"it is larger than {FETCH_BYTES >> 20} MiB. Scale it down")
        except TimeoutError:
            raise BadImage(f"the request's images were not fetched within {FETCH_SECONDS:g} s") from None
        except (aiohttp.ClientError, UnicodeError) as error:
            raise BadImage(f"it cannot be fetched ({type(error).__name__}: {error})") from None
        return bytes(data)


def _occurs_outside(ids: NDArray[np.int32], spans: tuple[ImageSpan, ...], token_id: int) -> bool:
    matches = ids == token_id
    for span in spans:
        matches[span.start : span.end] = False
    return bool(matches.any())
