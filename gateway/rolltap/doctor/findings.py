"""One line of the doctor's report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    topic: str
    # With a warning or a fault, it says what to do.
    text: str
    # A fault means that training would go wrong.
    verdict: Literal["ok", "warning", "fault"] = "ok"
