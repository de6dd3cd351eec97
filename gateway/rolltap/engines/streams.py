"""An engine's server-sent events, as bursts of tokens."""

from collections.abc import AsyncIterator, Callable

from rolltap.engines.base import Chunk, join_chunks
from rolltap.engines.transport import Exchange

# The data of a stream's last event.
DONE = b"[DONE]"

_GATHER_SECONDS = 0.1
# After a larger read, more may be waiting, and a pause would hold the engine back.
_SMALL_READ_BYTES = 1 << 16


async def bursts(
    response: Exchange, read: Callable[[list[bytes]], list[Chunk]], interval: int
) -> AsyncIterator[Chunk]:
    """One chunk for the events that arrive together. `read` decodes them, up to the one that finishes."""
    first, finished = True, False
    async for events in _event_batches(response):
        if finished or not (chunks := read(events)):
            continue
        burst = join_chunks(chunks)
        finished = burst.finish is not None
        yield burst
        # Routers and older engines ignore the interval. Their events gather in the socket's buffer.
        ignores_interval = not first and 0 < len(burst.ids) < interval * len(events)
        if ignores_interval and interval > 1 and not finished and sum(map(len, events)) < _SMALL_READ_BYTES:
            await response.pause(_GATHER_SECONDS)
        first = False


async def _event_batches(response: Exchange) -> AsyncIterator[list[bytes]]:
    """The data of the events that each read completes, however long their lines."""
    partial: list[bytes] = []
    async for data in response.chunks():
        *lines, rest = data.split(b"\n")
        if lines and partial:
            lines[0] = b"".join([*partial, lines[0]])
            partial.clear()
        if rest:
            partial.append(rest)
        if events := [line[5:].strip() for line in lines if line.startswith(b"data:")]:
            yield events
