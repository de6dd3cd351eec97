"""Reads argument values that are written much like JSON: Python's literals, and Gemma's."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec

from rolltap.chat import Json

T = TypeVar("T")

GEMMA_QUOTE = '<|"|>'

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[\w.+-]+")
_BARE_KEY = re.compile(r"[^\s:=,(){}\[\]][^:=,(){}\[\]]*")
_QUOTED = re.compile(
    r'''"""((?:[^\\]|\\.)*?)"""|'{3}((?:[^\\]|\\.)*?)'{3}|"((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)\'''',
    re.DOTALL,
)
# With nothing escaped, a quote ends the value only where the next argument, the next call or the end follows.
_UNESCAPED = re.compile(r"""(['"])(.*?)\1(?=, [\w.-]+=|\), [\w.-]+\(|\)\]\s*\Z)""", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[\da-fA-F]{2}|u[\da-fA-F]{4}|U00[\da-fA-F]{6}|.)", re.DOTALL)
_ESCAPED = dict(zip("nrtbf\\'\"/\n", [*"\n\r\t\b\f\\'\"/", ""], strict=True))
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def scalar(word: str) -> object:
    """A JSON value, or Python's spelling of a constant."""
    return msgspec.json.decode(_PYTHON_WORDS.get(word, word))


def literal(text: str) -> object:
    """A list or an object, in JSON or as Python prints it."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(text)
    cursor = Cursor(text)
    value = cursor.value()
    cursor.expect_end()
    return value


def _unescape(found: re.Match[str]) -> str:
    code = found[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, found[0])


class Cursor:
    """Moves through a text. Each method raises ValueError where the text is not what it reads."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0

    def accept(self, expected: str) -> bool:
        self._match(_SPACE)
        found = self._text.startswith(expected, self._at)
        self._at += len(expected) * found
        return found

    def expect(self, expected: str) -> None:
        if not self.accept(expected):
            raise ValueError(f"expected {expected!r}")

    def at_end(self) -> bool:
        self._match(_SPACE)
        return self._at == len(self._text)

    def expect_end(self) -> None:
        if not self.at_end():
            raise ValueError(f"unexpected text at {self._at}")

    def word(self) -> str:
        self._match(_SPACE)
        return self._match(_WORD)[0]

    def items(self, item: Callable[[], T], closer: str) -> list[T]:
        """Items with commas between them, up to the closer."""
        items = []
        while not self.accept(closer):
            items.append(item())
            if not self.accept(","):
                self.expect(closer)
                break
        return items

    def pairs(self, between: str, value: Callable[[], object], closer: str) -> Json:
        def pair() -> tuple[str, object]:
            key = self._string()
            key = self._match(_BARE_KEY)[0].rstrip() if key is None else key
            self.expect(between)
            return key, value()

        return dict(self.items(pair, closer))

    def value(self) -> object:
        if (text := self._string()) is not None:
            return text
        if self.accept("{"):
            return self.pairs(":", self.value, "}")
        for opener, closer in ("[]", "()"):
            if self.accept(opener):
                return self.items(self.value, closer)
        return scalar(self.word())

    def unescaped_value(self) -> object:
        """A value that, if it is a string, stands between its quotes just as it is."""
        quoted = self._text.startswith(("'", '"'), self._at)
        return self._match(_UNESCAPED)[2] if quoted else self.value()

    def _string(self) -> str | None:
        if self.accept(GEMMA_QUOTE):
            start, end = self._at, self._text.index(GEMMA_QUOTE, self._at)
            self._at = end + len(GEMMA_QUOTE)
            return self._text[start:end]
        if not self._text.startswith(("'", '"'), self._at):
            return None
        found = self._match(_QUOTED)
        text = _ESCAPE.sub(_unescape, found[found.lastindex or 0])
        # JSON escapes a character beyond U+FFFF as two halves.
        return text.encode("utf-16", "surrogatepass").decode("utf-16")

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        found = pattern.match(self._text, self._at)
        if found is None:
            raise ValueError(f"unexpected text at {self._at}")
        self._at = found.end()
        return found
