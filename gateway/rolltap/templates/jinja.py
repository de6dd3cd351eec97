"""This module runs a chat template in Jinja's sandbox, with the helpers that transformers provides."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rolltap.errors import InvalidRequest, SetupError, UnsupportedParameter
from rolltap.utils.json import Json

_DICT_ATTRIBUTES = frozenset(dir(dict))


class TemplateRefusal(InvalidRequest):
    """The template raised an error on these messages."""


class _GenerationTag(Extension):
    """`{% generation %}` marks assistant text for transformers' masks, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    """This gives the same results as its base, which spends most of a render on checking attributes."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._safe: set[tuple[type, str]] = set()

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Jinja judges an attribute by its name and its object's type.
        key = (type(obj), attr)
        if key not in self._safe and super().is_safe_attribute(obj, attr, value):
            self._safe.add(key)
        return key in self._safe


def _tojson(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


class Jinja:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _tojson
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(source)
        except TemplateError as error:
            raise SetupError(f"The chat template is not valid Jinja: {error}") from None
        # Each render copies the globals, which is faster for a plain dict.
        self._template.globals = dict(self._template.globals)
        self.source = source
        self.variables = meta.find_undeclared_variables(environment.parse(source))
        self._special_tokens = special_tokens
        self._reserved = {"messages", "tools", "add_generation_prompt", *special_tokens, *environment.globals}

    def render(
        self, messages: list[Json], tools: list[Json] | None, arguments: Json, *, prompt: bool = True
    ) -> str:
        if reserved := self._reserved.intersection(arguments):
            raise UnsupportedParameter(f"chat_template_kwargs.{min(reserved)}", "the gateway sets it")
        context = {"documents": None, **arguments, **self._special_tokens}
        context.update(messages=messages, tools=tools, add_generation_prompt=prompt)
        try:
            return self._template.render(context)
        except (
            TemplateError,
            TypeError,
            ValueError,
            LookupError,
            AttributeError,
            ArithmeticError,
            RecursionError,
        ) as error:
            raise TemplateRefusal(
                f"The model's chat template refused this conversation: {error}", param="messages"
            ) from None
