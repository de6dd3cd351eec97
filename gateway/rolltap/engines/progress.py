"""Keeps what is known of a silent generation, so that a stall can be told from a long reply."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(slots=True)
class Progress:
    sampled: int = 0
    # The most tokens that the engine can sample before its next chunk comes.
    most_unseen: int = 0
    # When a request last failed since the previous chunk, by `time.monotonic`. Its tokens were lost.
    failed_at: float | None = None
    # This asks the engine to stop and send its tokens so far, if it can do that.
    interrupt: Callable[[], None] | None = None
    # If someone is watching, this gets the number of tokens in the next chunk.
    next_chunk: asyncio.Future[int] | None = None

    def watch(self) -> asyncio.Future[int]:
        self.next_chunk = self.next_chunk or asyncio.get_running_loop().create_future()
        return self.next_chunk

    def note_chunk(self, tokens: int) -> None:
        self.sampled += tokens
        self.failed_at = None
        if self.next_chunk:
            self.next_chunk.set_result(tokens)
            self.next_chunk = None

    def note_failure(self) -> None:
        self.failed_at = time.monotonic()
