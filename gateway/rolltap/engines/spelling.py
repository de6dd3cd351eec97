"""A prompt's IDs as JSON. Writing them all anew would be a long session's largest cost."""

import numpy as np
import orjson
from numpy.typing import NDArray
from xxhash import xxh3_128_digest


class Spelling:
    """Keeps one session's last prompt, and writes only what the next one adds to it."""

    def __init__(self) -> None:
        self._count = 0
        self._digest = b""
        self._text = b""

    def of(self, prompt: NDArray[np.int32]) -> orjson.Fragment:
        extends = self._count < len(prompt) and xxh3_128_digest(prompt[: self._count].data) == self._digest
        text = orjson.dumps(prompt[self._count * extends :], option=orjson.OPT_SERIALIZE_NUMPY)
        self._text = b",".join([memoryview(self._text)[:-1], memoryview(text)[1:]]) if extends else text
        self._count, self._digest = len(prompt), xxh3_128_digest(prompt.data)
        return orjson.Fragment(self._text)
