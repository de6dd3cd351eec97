"""The strings that a template writes around a reply's parts: cutting them up, and matching them."""

import re
from collections.abc import Iterable

# These stand for a tool's name, an argument's key and a call's ID in a format's strings.
NAME, KEY, ID = "«name»", "«key»", "«id»"
NAME_PATTERN = r"[\w.:/-]+"
ID_PATTERN = r"[A-Za-z0-9_-]{1,32}"

# A tag may be unfinished, as `<function=` is.
_TAG = r"<+[^<>\n]*(?:>+|\Z)|\[/?[A-Z_]{2,}\]"
_ATOM = re.compile(rf"{_TAG}|\w+|\S")
_SHORTEST_MARKER = 3


def markers_in(text: str) -> list[str]:
    """Its tags, and each line of other text."""
    parts = re.split(rf"({_TAG})|\n", text)
    return [part.strip() for part in parts if part and part.strip()]


def is_distinct(marker: str) -> bool:
    """Whether it is too long to turn up by chance."""
    return len(marker) >= _SHORTEST_MARKER


def is_tag(marker: str) -> bool:
    return is_distinct(marker) and re.fullmatch(_TAG, marker) is not None


def is_telling(marker: str) -> bool:
    """Whether no ordinary text would hold it, as it might a word or a code fence."""
    return is_distinct(marker) and re.match(r"[^\w`\"].*[^\W\d]", marker) is not None


def first_marker(text: str) -> str:
    """With what follows it, if it is too short alone."""
    end = 0
    for marker in markers_in(text):
        end = text.index(marker, end) + len(marker)
        if is_distinct(text[:end].strip()):
            break
    return text[:end].strip()


def shared_start(text: str, other: str) -> int:
    """Where `text` stops beginning as `other` does. Space does not count, and no tag or word is cut."""
    if text.startswith(other) and not other.endswith("<"):
        return len(other)
    end = 0
    for ours, theirs in zip(_ATOM.finditer(text), _ATOM.findall(other), strict=False):
        if ours[0] != theirs:
            break
        end = ours.end()
    return end - _overlap(text[:end], text[end:])


def shared_end(text: str, other: str) -> int:
    """From where `text` ends as `other` does."""
    start = len(text)
    for ours, theirs in zip([*_ATOM.finditer(text)][::-1], _ATOM.findall(other)[::-1], strict=False):
        if ours[0] != theirs:
            break
        start = ours.start()
    return start + _overlap(text[start:][::-1], text[:start][::-1])


def _overlap(shared: str, rest: str) -> int:
    """How many signs at the end of `shared` open the next marker, as when `@@a@@` and `@@b@@` share two."""
    signs = re.search(r"(\w?)(([^\w\s<>\[\]])\3*)\Z", shared)
    if not (signs and rest[:1].isalnum() and shared[: signs.start(2)].strip()):
        return 0
    return len(signs[2]) // 2 if signs[1] else len(signs[2])


def exactly(text: str) -> str:
    """A pattern for a format's string, however it is spaced."""
    words = [word for marker in markers_in(text) for word in marker.split()]
    pattern = r"\s*".join(map(re.escape, words))
    return pattern.replace(NAME, NAME_PATTERN).replace(ID, ID_PATTERN)


def loosely(markers: Iterable[str], once: Iterable[str] = ()) -> str:
    """A pattern for these markers in order, of which any may be dropped, and most may be doubled."""
    pattern = ""
    single = set(once)
    for marker in markers:
        # A second word may be the start of a tool's name.
        repeat = "?" if marker in single or marker[-1].isalnum() else "{0,3}"
        pattern += rf"(?:\s*{exactly(marker)}){repeat}"
    return pattern
