"""What the parser needs from a format of tool calls."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from rolltap.utils.json import Json

# Each tool's parameter schema, by the tool's name.
Schemas = dict[str, Json]
# The ID by which a template must know a call, from the tool's name and the call's tag.
CallId = Callable[[str, str], str]


class ParsedCall(NamedTuple):
    name: str
    # An object, or the JSON text of one.
    arguments: Json | str
    # The letters or digits by which the model named this call, in formats where it does.
    tag: str = ""


class CallFormat(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def opener(self) -> str:
        """The marker that begins a block of calls. Without one, only its shape tells a call from text."""

    @property
    def closer(self) -> str: ...

    @property
    def triggers(self) -> tuple[str, ...]:
        """The texts with which a block may begin."""

    @property
    def markers(self) -> tuple[str, ...]:
        """Texts that hold all the added tokens that belong to a block."""

    @property
    def call_id(self) -> CallId | None: ...

    @property
    def cues(self) -> tuple[str, ...]:
        """Strings that identify this format, in a template that writes no calls or in its tokenizer."""

    def read(
        self, text: str, start: int, schemas: Schemas, *, truncated: bool
    ) -> tuple[list[ParsedCall], int]:
        """The calls of the block that starts there, and its end. Raises ValueError if any is malformed."""

    def skip(self, text: str, start: int, schemas: Schemas) -> int:
        """Where to look for calls again, after a block that could not be read."""

    def resembles(self, text: str, schemas: Schemas) -> bool:
        """Whether text that was not read as a call looks meant as one."""

    def begin(self, name: str | None) -> str | None:
        """What `tool_choice` prefills, for this tool or for any. None if no text forces that."""

    def write(self, calls: list[tuple[str, Json]]) -> str | None:
        """None if the format can only be read."""


def properties_of(schema: Json | None) -> Json:
    properties = (schema or {}).get("properties")
    return properties if isinstance(properties, dict) else {}


def own_tag(name: str, tag: str) -> str:
    """The `CallId` of a model that names its calls as it likes."""
    return tag
