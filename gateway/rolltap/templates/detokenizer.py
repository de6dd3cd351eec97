"""Sampled IDs to text, a few at a time, without ever splitting a character or a stop string."""

import codecs
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import compress, count
from os.path import commonprefix

from rolltap.templates.vocabulary import Vocabulary

_Utf8 = codecs.getincrementaldecoder("utf-8")


class Marks:
    """Stand-ins for the markers that have a token of their own.

    Each is a lone surrogate, which no decoded text can hold. So a marker is recognised by its token ID
    where it has one, and the same letters written with ordinary tokens stay text.
    """

    def __init__(self, vocabulary: Vocabulary, markers: Iterable[str]) -> None:
        tokens = sorted(set(vocabulary.added_in(*markers)), key=lambda token: (-len(token), token))
        self._stand_ins = {marker: chr(0xD800 + index) for index, marker in enumerate(tokens)}
        self.by_id = {vocabulary.added[marker]: mark for marker, mark in self._stand_ins.items()}

    def hide(self, text: str) -> str:
        for marker, mark in self._stand_ins.items():
            text = text.replace(marker, mark)
        return text

    def shield(self, text: str) -> tuple[str, dict[str, str]]:
        """Restore the markers, and disguise text that only looks like one. Returns the disguises too."""
        hidden = {f"@@rolltap.text{i};": marker for i, marker in enumerate(self._stand_ins) if marker in text}
        for disguise, marker in hidden.items():
            text = text.replace(marker, disguise)
        return self.restore(text), hidden

    def restore(self, text: str) -> str:
        for marker, mark in () if text.isascii() else self._stand_ins.items():
            text = text.replace(mark, marker)
        return text


def find_first(text: str, needles: Iterable[str]) -> tuple[int, str | None]:
    """The earliest needle and its position. With none, how much of the text cannot begin one."""
    found = [(position, needle) for needle in needles if (position := text.find(needle)) >= 0]
    if found:
        return min(found)
    safe = len(text)
    for needle in needles:
        for start in range(max(0, len(text) - len(needle) + 1), safe):
            if needle.startswith(text[start:]):
                safe = start
                break
    return safe, None


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, marks: Marks, skip_token_ids: frozenset[int]) -> None:
        """`skip_token_ids` holds the tokens that are not text: the marks, and those that are left out."""
        self._pieces = vocabulary.pieces
        self._marks = marks.by_id
        self._skip_token_ids = skip_token_ids
        self._utf8 = _Utf8("replace")
        self._drop_space = vocabulary.prepends_space

    def feed(self, ids: Sequence[int]) -> str:
        text = ""
        start = 0
        piece = self._pieces.__getitem__
        for at in compress(count(), map(self._skip_token_ids.__contains__, ids)):
            mark = self._marks.get(ids[at], "")
            text += self._utf8.decode(b"".join(map(piece, ids[start:at])), final=bool(mark)) + mark
            start = at + 1
        text += self._utf8.decode(b"".join(map(piece, ids[start:])))
        if self._drop_space and text:
            self._drop_space = False
            return text.removeprefix(" ")
        return text

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class _Stops:
    """Stop strings, indexed so that a token costs the same however many there are."""

    def __init__(self, stops: tuple[str, ...], marks: Marks) -> None:
        # Each as it may be sampled, and as it was asked for.
        self.asked = {variant: stop for stop in stops for variant in (stop, marks.hide(stop))}
        self._sorted = sorted(self.asked)
        self._lengths: dict[str, set[int]] = {}
        for variant in self.asked:
            self._lengths.setdefault(variant[-1], set()).add(len(variant))

    def ending_at(self, text: str, end: int) -> list[tuple[int, str]]:
        """The stop strings that end there, with their starts."""
        starts = (end - length for length in self._lengths.get(text[end - 1], ()) if length <= end)
        return [(start, text[start:end]) for start in starts if text[start:end] in self.asked]

    def may_begin(self, text: str) -> bool:
        at = bisect_left(self._sorted, text)
        return at < len(self._sorted) and self._sorted[at].startswith(text)


_indexed_stops = lru_cache(maxsize=64)(_Stops)


class StopScanner:
    """Passes text on up to the first stop string, holding back what may become one."""

    def __init__(self, stops: Sequence[str], marks: Marks) -> None:
        self._stops = _indexed_stops(tuple(stops), marks)
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        seen = len(self._held)
        text = self._held + text
        found = [one for end in range(seen + 1, len(text) + 1) for one in self._stops.ending_at(text, end)]
        if found:
            position, variant = min(found)
            self._held = ""
            self.matched = self._stops.asked[variant]
        else:
            position = next((at for at in range(len(text)) if self._stops.may_begin(text[at:])), len(text))
            self._held = text[position:]
        return text[:position]

    @property
    def holds(self) -> bool:
        return bool(self._held)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _shared_length(a: str, b: str) -> int:
    return len(commonprefix([a, b]))  # noqa: RUF071


class Channel:
    """The text of one part of a reply. Whitespace at its edges is held back, as it may belong to a marker."""

    def __init__(self, *, trim_start: bool) -> None:
        self.parts: list[str] = []
        self.trim_start = trim_start
        self._space = ""
        self._taken = 0
        # The start that the request gave, which is not sent back.
        self._given = ""
        self._unmatched = ""

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def trims(self) -> bool:
        """Whether space that came now would be left out."""
        return self.trim_start and not self.parts

    @property
    def given_length(self) -> int:
        return _shared_length(self._given, self.text) if self._given else 0

    def add(self, text: str) -> None:
        if self.trims:
            text = text.lstrip()
        if body := text.rstrip():
            self.parts.append(("" if self.trims else self._space) + body)
            self._space = ""
        self._space += text[len(body) :]

    def keep_space(self) -> None:
        if self._space and not self.trims:
            self.parts.append(self._space)

    def mark_given(self, pending: str) -> None:
        """Mark the text so far, and `pending`, as the request's prefill, which is not sent back."""
        self._given = self._unmatched = pending.lstrip() if self.trims else self.text + self._space + pending

    def take(self) -> str:
        fresh = "".join(self.parts[self._taken :])
        self._taken = len(self.parts)
        if not self._unmatched:
            return fresh
        same = _shared_length(self._unmatched, fresh)
        self._unmatched = self._unmatched[same:] if same == len(fresh) else ""
        return fresh[same:]
