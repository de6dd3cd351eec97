"""Exported chats in the shape that one model's template takes, as TRL's trainers need them."""

from typing import Any

import msgspec

from rolltap.chat import Json, Setup
from rolltap.protocols.chat_completions.messages import decode_messages
from rolltap.templates.fitting import Fitter
from rolltap.templates.template import Template


class ChatShaper:
    def __init__(self, template: Template) -> None:
        self._fitter = Fitter(template.renderer.traits, _unescaped)

    def __call__(self, chat: Json) -> Json:
        messages = decode_messages([msgspec.Raw(msgspec.json.encode(one)) for one in chat["messages"]])
        tools = self._fitter.tools(Setup(msgspec.json.encode(chat.get("tools", [])).decode()))
        shaped: Json = {"messages": self._fitter.messages(messages, tools, None)}
        if tools:
            # As text, which TRL takes too: a table would give every tool the fields of them all.
            shaped["tools"] = msgspec.json.encode(tools).decode()
        if images := [image.url for message in messages for image in message.images]:
            shaped["images"] = images
        return shaped


def _unescaped(value: Any, role: str) -> Any:
    return value
