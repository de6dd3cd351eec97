"""Messages to text: fits them to the roles that the template takes, and cuts out what a turn adds."""

import re
from dataclasses import dataclass

from msgspec import structs

from rolltap.chat import Json, Message, Setup
from rolltap.templates.escaping import SENTINEL, Escaper
from rolltap.templates.formats import CallFormat
from rolltap.templates.jinja import Jinja, TemplateRefusal
from rolltap.templates.vocabulary import any_of


@dataclass(frozen=True)
class Traits:
    """What probing found out about a template. The defaults pass messages through as they are."""

    leading_system: bool = True
    later_system: bool = True
    repeated_user: bool = True
    reasoning_key: str = "reasoning_content"
    # Set if the template asks for calls in this format, but does not render `tool_calls` itself.
    inline_calls: CallFormat | None = None
    # The tokens with which the template ends an assistant turn.
    closers: tuple[str, ...] = ()
    # Whether a short window of messages renders the same tail as the whole history, and without the tools.
    window: bool = False
    window_needs_tools: bool = True


_QUESTION = Message("user", "?")


class Renderer:
    def __init__(self, jinja: Jinja, traits: Traits, escaper: Escaper) -> None:
        self.jinja = jinja
        self.traits = traits
        self.escaper = escaper
        self._closer = re.compile(any_of(list(traits.closers)))

    def render(self, messages: list[Message], setup: Setup, *, prompt: bool = True) -> str:
        return self._run(self._fit(messages), setup, with_tools=True, prompt=prompt)

    def tail(self, messages: list[Message], start: int, setup: Setup) -> str:
        """What the template writes after the reply at `start - 1`, from the token that closes it."""
        before = messages[: start - 1]
        if self.traits.window:
            # The instructions stay, because some templates read switches from them.
            count = next((i for i, message in enumerate(before) if message.role != "system"), len(before))
            before = [*before[:count], _QUESTION]
        reply = structs.replace(messages[start - 1], content="", reasoning="")
        fitted = self._fit([*before, reply, *messages[start:]], marked=reply)
        text = self._run(fitted, setup, with_tools=self.traits.window_needs_tools, prompt=True)
        mark = text.rfind(SENTINEL)
        if mark < 0 or (end := self.find_closer(text, mark)) is None:
            raise TemplateRefusal(
                "The model's chat template does not show where the last reply ends, so this conversation "
                "cannot be continued exactly. Serve it with --history template.",
                param="messages",
            )
        return text[end:]

    def find_closer(self, text: str, start: int) -> int | None:
        found = self._closer.search(text, start)
        return found.start() if found else None

    def _run(self, messages: list[Json], setup: Setup, *, with_tools: bool, prompt: bool) -> str:
        tools = self.escaper.escape(setup.tools, "system") if with_tools else []
        return self.jinja.render(
            messages, tools, self.escaper.escape(setup.arguments, "system"), prompt=prompt
        )

    def _fit(self, messages: list[Message], marked: Message | None = None) -> list[Json]:
        traits = self.traits
        fitted: list[Json] = []
        names: dict[str, str] = {}
        leading = True
        for message in messages:
            entry: Json = {
                "role": message.role,
                "content": self.escaper.escape(message.content, message.role),
            }
            leading = leading and message.role == "system"
            if message.role == "assistant":
                self._fit_reply(message, entry, marked=message is marked)
                names = {call.id: call.name for call in message.tool_calls}
            elif message.role == "tool":
                named = {"tool_call_id": message.tool_call_id, "name": names.get(message.tool_call_id, "")}
                entry |= self.escaper.escape(named, "tool")
            elif message.name:
                entry["name"] = self.escaper.escape(message.name, "tool")

            if leading and not traits.leading_system:
                entry["role"] = "user"
            elif message.role == "system" and not leading and not traits.later_system:
                # It stays in place: moving it to the front would rewrite every earlier token.
                entry = {"role": "user", "content": f"<system>\n{entry['content']}\n</system>"}

            repeats = {"system": traits.later_system, "user": traits.repeated_user}.get(entry["role"], True)
            if not repeats and fitted and fitted[-1]["role"] == entry["role"]:
                fitted[-1]["content"] += "\n\n" + entry["content"]
            else:
                fitted.append(entry)
        return fitted

    def _fit_reply(self, message: Message, entry: Json, *, marked: bool) -> None:
        if message.reasoning:
            entry[self.traits.reasoning_key] = self.escaper.escape(message.reasoning, "assistant")
        calls = []
        for call in message.tool_calls:
            arguments = {} if marked else call.parsed()
            function = {
                "name": call.name,
                "arguments": {"unparsed": call.arguments} if arguments is None else arguments,
            }
            calls.append(
                self.escaper.escape({"id": call.id, "type": "function", "function": function}, "tool")
            )
        if marked and calls:
            calls[-1]["function"]["arguments"] = {"value": SENTINEL}
        elif marked:
            entry["content"] = SENTINEL

        form = self.traits.inline_calls
        if calls and form and form.write:
            bodies = [form.write(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            texts = [entry["content"], *(form.opener + body + form.closer for body in bodies)]
            entry["content"] = "\n".join(filter(None, texts))
        elif calls:
            entry["tool_calls"] = calls
