"""Renders a finished chat into the rows that the gateway would have recorded, had the model said it."""

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
from msgspec import structs

from rolltap.chat import ChatRequest, ImageSpan, Message, TemplateInputs
from rolltap.config import GatewayConfig
from rolltap.errors import InvalidRequest, SetupError
from rolltap.protocols.base import json_text
from rolltap.protocols.chat_completions.messages import decode_messages, decode_tools
from rolltap.protocols.parameters import function_tool, with_arguments
from rolltap.protocols.template_defaults import TemplateDefaults
from rolltap.sessions.records import Turn, packed
from rolltap.templates.adapter import one_call_each
from rolltap.templates.loading import load_template
from rolltap.templates.parser import parse
from rolltap.templates.probe.prober import reply_ids
from rolltap.templates.probe.samples import THINKING
from rolltap.templates.template import Prompt
from rolltap.utils.json import Json
from rolltap.vision.prompts import Vision
from rolltap.vision.requests import Images
from rolltap_trainers.rows import Row, with_images

logger = logging.getLogger("rolltap")

_NO_REASONING = "A reply's reasoning is not trained, since the chat template has no place for it"
_NO_TEXT = "The text beside a tool call is not trained, since the chat template has no place for it"


@dataclass(frozen=True)
class Chat:
    # The origin says where a person finds the chat, such as "chats.jsonl, line 7".
    origin: str
    # The messages and the tools have Chat Completions' shape.
    messages: list[Json]
    tools: list[Json]
    # These are the positions of the replies to train.
    trained: Collection[int]
    template_arguments: Json = field(default_factory=dict)


class Notes:
    """Collects what is not trained as it was given, so that each kind is reported once."""

    def __init__(self) -> None:
        self.unused_columns: dict[str, None] = {}
        self._origins: dict[str, list[str]] = defaultdict(list)

    def add(self, note: str, origin: str) -> None:
        self._origins[note].append(origin)

    def log(self) -> None:
        if self.unused_columns:
            logger.warning("These columns are not used: %s.", ", ".join(self.unused_columns))
        for note, (first, *others) in self._origins.items():
            logger.warning("%s: %s%s.", note, first, f", and {len(others)} more" if others else "")


@dataclass
class _Sequence:
    ids: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    images: list[ImageSpan] = field(default_factory=list)

    def add(self, prompt: Prompt, sampled: list[int]) -> None:
        self.images += [span.moved(len(self.ids)) for span in prompt.images]
        self.ids += prompt.ids + sampled
        self.mask += [0] * len(prompt.ids) + [1] * len(sampled)

    def row(self, name: str) -> Row:
        ids, mask = np.array(self.ids, np.int32), np.array(self.mask, np.uint8)
        return Row(name, ids, mask, np.zeros(len(ids), np.float32), images=tuple(self.images))


class ChatRenderer:
    def __init__(self, config: GatewayConfig, image_folder: Path, notes: Notes) -> None:
        template = self._template = load_template(config.model, config.chat_template, config.tool_format)
        self._build = template.build_rerendered if config.history == "template" else template.build_appended
        self._defaults = TemplateDefaults(template, config.template_defaults)
        self._images = Images(template, image_folder, config)
        self._image_folder = image_folder
        self._notes = notes

    async def rows(self, chat: Chat) -> list[Row]:
        """Return a chat's rows, or raise a SetupError that starts with its origin."""
        try:
            sequences, notes = await self._render(chat)
        except InvalidRequest as error:
            raise SetupError(f"{chat.origin}: {error}") from None
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            raise SetupError(
                f"{chat.origin}: {half!a} is half of a character, as where an emoji was cut. Remove it."
            ) from None
        for note in sorted(notes | self._unshown(chat, sequences)):
            self._notes.add(note, chat.origin)
        rows = [sequence.row(chat.origin) for sequence in sequences]
        return await with_images(rows, str(self._image_folder))

    async def _render(self, chat: Chat) -> tuple[list[_Sequence], set[str]]:
        """Return a chat's sequences, and notes on how they differ from the chat."""
        messages = decode_messages([msgspec.Raw(msgspec.json.encode(message)) for message in chat.messages])
        tools = decode_tools(msgspec.Raw(msgspec.json.encode(chat.tools)))
        request = self._template.admit(ChatRequest(messages, with_arguments(tools, chat.template_arguments)))
        request = self._defaults.fill(request)
        vision = None
        if any(message.images for message in messages):
            request, vision = await self._images.resolve(request), await self._images.vision()
        request, trained = self._as_turns(request, chat.trained)
        sequences, notes = self._sequences(request, trained, vision)
        variables = self._template.renderer.jinja.variables
        switches = {name: value for name, value in THINKING.arguments.items() if name in variables}
        if _NO_REASONING in notes and switches and switches.keys().isdisjoint(request.inputs.arguments):
            inputs = with_arguments(tools, switches | request.inputs.arguments)
            request = structs.replace(request, inputs=inputs)
            thinking_sequences, thinking_notes = self._sequences(request, trained, vision)
            if _NO_REASONING not in thinking_notes:
                switched = f"A chat with reasoning is rendered with {' and '.join(switches)} set to true"
                return thinking_sequences, {switched, *thinking_notes}
        return sequences, notes

    def _as_turns(self, request: ChatRequest, trained: Collection[int]) -> tuple[ChatRequest, list[int]]:
        """Return a chat and its trained positions, with one reply for each call if the model needs that."""
        if self._template.renderer.traits.parallel_calls:
            return request, sorted(trained)
        replies = [index for index, message in enumerate(request.messages) if message.role == "assistant"]
        messages: list[Message] = []
        positions = []
        for start, end in pairwise([0, *replies, len(request.messages)]):
            for message in one_call_each(request.messages[start:end], None):
                if start in trained and message.role == "assistant":
                    positions.append(len(messages))
                messages.append(message)
        return structs.replace(request, messages=messages), positions

    def _sequences(
        self, chat: ChatRequest, trained: list[int], vision: Vision | None
    ) -> tuple[list[_Sequence], set[str]]:
        sequences: list[_Sequence] = []
        notes: set[str] = set()
        parent, start = None, 0
        for position in trained:
            arguments = (structs.replace(chat, messages=chat.messages[:position]), parent, start)
            prompt = vision.prompt(self._build, *arguments) if vision else self._build(*arguments)
            reply, ids, losses = self._sampled(chat, position, prompt)
            notes.update(losses)
            if prompt.standalone:
                sequences.append(_Sequence())
            sequences[-1].add(prompt, ids)
            parent, start = _as_parent(reply, ids, prompt), position + 1
        return sequences, notes

    def _sampled(
        self, chat: ChatRequest, position: int, prompt: Prompt
    ) -> tuple[Message, list[int], list[str]]:
        """Return a reply as the model would sample it, its IDs, and notes on what the template leaves out.

        The IDs are parsed back as the gateway would parse them, which shows that they say what the chat does.
        """
        reply, *later = chat.messages[position:]
        if reply.images:
            raise InvalidRequest("A reply holds an image, which cannot be trained. Remove it.")
        for call in reply.tool_calls:
            if call.parsed() is None:
                raise InvalidRequest(
                    f"The arguments of a call to {call.name} are not a JSON object: {call.arguments!r:.60}. "
                    'Correct them, or give the reply "weight": 0.'
                )
        renderer, output = self._template.renderer, self._template.output_format
        # A chat need not list the tools that it calls, and text that looks like a call is only text.
        tools = [function_tool(call.name, None, None) for call in reply.tool_calls]
        called = TemplateInputs(json_text(tools))
        for written, meant, losses in self._wordings(reply):
            ids = reply_ids(renderer, output, written, later, chat.inputs)
            if _gist(parse(output, called, prompt.end, ids)) == _gist(meant):
                return meant, ids, losses
        raise InvalidRequest(
            f"The chat template would change the reply {reply.content or reply.tool_calls[:1]!r:.60}. Remove "
            'the template\'s own markers from it, or give it "weight": 0.'
        )

    def _wordings(self, reply: Message) -> Iterator[tuple[Message, Message, list[str]]]:
        """Yield the ways to give a reply to the template, best first, with what each says and leaves out."""
        tags = self._template.output_format.thinking
        meant = reply
        text = reply.content.lstrip()
        if tags and not reply.reasoning and text.startswith(tags.opener):
            reasoning, closer, content = text.removeprefix(tags.opener).partition(tags.closer)
            if closer:
                meant = structs.replace(reply, reasoning=reasoning.strip(), content=content.lstrip())
        yield reply, meant, []
        if meant is not reply:
            yield meant, meant, []
        elif tags and reply.reasoning:
            # Some templates know no field for reasoning, and their models write it before the content.
            inline = f"{tags.opener}\n{reply.reasoning}\n{tags.closer}\n{reply.content}"
            yield structs.replace(reply, reasoning="", content=inline), meant, []
        has_text_beside_calls = meant.content and meant.tool_calls
        if meant.reasoning and (meant.content or meant.tool_calls):
            shorter = structs.replace(meant, reasoning="")
            yield shorter, shorter, [_NO_REASONING]
        if has_text_beside_calls:
            shorter = structs.replace(meant, content="")
            yield shorter, shorter, [_NO_TEXT]
        if has_text_beside_calls and meant.reasoning:
            shorter = structs.replace(meant, content="", reasoning="")
            yield shorter, shorter, [_NO_REASONING, _NO_TEXT]

    def _unshown(self, chat: Chat, sequences: list[_Sequence]) -> set[str]:
        """Return notes on the template arguments and the speakers' names that have no effect."""
        unread = chat.template_arguments.keys() - self._template.renderer.jinja.variables
        notes = {f"The chat template has no argument {name!r}" for name in unread}
        speakers = {message.get("name") for message in chat.messages if message["role"] != "tool"}
        if names := list(filter(None, speakers)):
            text = "".join(self._template.vocabulary.decode(sequence.ids) for sequence in sequences)
            if not all(name in text for name in names):
                notes.add("A message's `name` is not shown to the model")
        return notes


def _gist(reply: Message) -> tuple[str, list[tuple[str, set[str]]]]:
    """Return a reply's text, and its calls' names and parameters, in a form that rendering does not change.

    Templates trim space, and may write the text beside calls as reasoning. Tokenizers normalise characters.
    """
    text = unicodedata.normalize("NFKC", reply.reasoning + reply.content)
    return "".join(text.split()), [(call.name, set(call.parsed() or ())) for call in reply.tool_calls]


def _as_parent(reply: Message, ids: list[int], prompt: Prompt) -> Turn:
    """Return a turn with what a template needs in order to go on from it."""
    sampled = packed("i", ids)
    return structs.replace(
        Turn.of_reply(reply), standalone=prompt.standalone, sampled=sampled, rendered=prompt.rendered
    )
