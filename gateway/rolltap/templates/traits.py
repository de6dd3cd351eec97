"""What probing finds out about a chat template."""

from dataclasses import dataclass

from rolltap.templates.calls.base import CallFormat


@dataclass(frozen=True)
class Traits:
    """The defaults pass messages through as they are."""

    # Whether it wants every content as a list of parts.
    parts: bool = False
    leading_system: bool = True
    later_system: bool = True
    repeated_user: bool = True
    reasoning_key: str = "reasoning_content"
    # Whether it fails on a reply without that field, and on `tools=None`.
    always_reasoning: bool = False
    always_tools: bool = False

    # The added tokens with which it ends a reply. None if the next message's opener does that.
    ending: tuple[str, ...] = ()
    # The stop tokens that, when sampled, take the place of that ending.
    enders: frozenset[int] = frozenset()

    calls: CallFormat | None = None
    # Whether Rolltap lists the tools, and writes past calls, because the template does not.
    describe_tools: bool = False
    inline_calls: bool = False
    # Whether it fails on a tool with no description or parameters.
    whole_tools: bool = False
    # Whether it shows tools only within a system message.
    tools_need_instructions: bool = False
    text_arguments: bool = False
    parallel_calls: bool = True
    # Whether a message with calls may have both content and reasoning.
    content_beside_reasoning: bool = True

    # Whether a short window of messages renders the same tail as the whole history, and without the tools.
    window: bool = False
    window_needs_tools: bool = True
