"""A reply's content, or its reasoning, as it goes out in deltas."""

from os.path import commonprefix


def _shared_length(a: str, b: str) -> int:
    return len(commonprefix([a, b]))  # noqa: RUF071


class Channel:
    """Space at its edges is held back, as it may belong to a marker."""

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
        """All so far was the request's, and so is `pending`, which may yet be added."""
        self._given = self._unmatched = pending.lstrip() if self.trims else self.text + self._space + pending

    def take(self) -> str:
        fresh = "".join(self.parts[self._taken :])
        self._taken = len(self.parts)
        if not self._unmatched:
            return fresh
        same = _shared_length(self._unmatched, fresh)
        self._unmatched = self._unmatched[same:] if same == len(fresh) else ""
        return fresh[same:]
