"""The ways in which models write reasoning and tool calls, as data for the parser."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, replace
from itertools import starmap
from typing import Literal

from rolltap.chat import Json
from rolltap.errors import SetupError
from rolltap.plugins import load_object
from rolltap.templates import readers
from rolltap.templates.literals import GEMMA_QUOTE
from rolltap.templates.readers import Call, Schemas

Part = Literal["reasoning", "content", "call"]


@dataclass(frozen=True)
class ToolFormat:
    """How a model writes tool calls. docs/templates.md shows how to add one."""

    name: str
    # With no opener, a reply that starts with `{` may be a call. With no closer, calls run to its end.
    opener: str
    closer: str
    # From the text between the markers to each call's name and arguments. Raises ValueError if malformed.
    read: Callable[[str, Schemas], Iterable[tuple[str, Json] | Call]]
    _: KW_ONLY
    # The tokenizer's added tokens that `read` needs to see.
    tokens: tuple[str, ...] = ()
    # What `tool_choice` prefills after the opener, for this tool or for any. None if no text forces that.
    begin: Callable[[str | None], str | None] = lambda name: None if name else ""
    # The reverse of `read`, for templates that do not write calls themselves.
    write: Callable[[list[tuple[str, Json]]], str] | None = None
    # A template that writes no calls means this format if it, or its tokenizer, has all of these.
    cues: tuple[str, ...] = ()
    # The ID by which the template must know a call, from the tool's name and the call's tag.
    call_id: Callable[[str, str], str] | None = None

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.closer, *self.tokens)))

    def spell(self, calls: list[tuple[str, Json]]) -> str:
        assert self.write is not None
        return self.opener + self.write(calls) + self.closer


@dataclass(frozen=True)
class ReasoningFormat:
    name: str
    opener: str
    closer: str

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer


@dataclass(frozen=True)
class Sections:
    """A reply as a run of sections, each with a header that says which part of the reply it is."""

    name: str
    # Each ends a header.
    openers: tuple[str, ...]
    closer: str
    tokens: tuple[str, ...]
    # None if the text is no header at all.
    route: Callable[[str], Part | None]
    # The header of the answer.
    answer: str
    calls: ToolFormat

    @property
    def markers(self) -> tuple[str, ...]:
        return *self.openers, self.closer, *self.tokens


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _python_call(name: str, arguments: Json) -> str:
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def _nine_characters(name: str, tag: str) -> str:
    return tag.rjust(9, "0")[-9:]


def _named(always: str, then: str) -> Callable[[str | None], str]:
    """A call's beginning: the text before the tool's name, and after it."""
    return lambda name: always + (name + then if name else "")


def _json_head(lead: str, key: str) -> Callable[[str | None], str]:
    # The space is left to the model, whose next token begins with it.
    return lambda name: lead + '{"name":' + (f' {_json(name)}, "{key}":' if name else "")


def _invocations(name: str, block: str, prefix: str) -> ToolFormat:
    begin = _named(f'\n<{prefix}invoke name="', '">')
    return ToolFormat(name, f"<{block}>", f"</{block}>", readers.invocations, begin=begin)


def _harmony_part(header: str) -> Part | None:
    if "to=" in header:
        return "call"
    return "reasoning" if "<|channel|>analysis" in header else "content" if "<|" in header else None


def _muse_part(header: str) -> Part | None:
    if (to := re.search(r"to=([^\s<]*)", header)) is None:
        return "content" if "<|" in header else None
    return "reasoning" if to[1] == "self" else "content" if to[1] in ("user", "commentary") else "call"


def _inkling_part(header: str) -> Part | None:
    if header.endswith("<|content_invoke_tool_json|>"):
        return "call"
    return "reasoning" if header.endswith("<|content_thinking|>") else "content" if "<|" in header else None


REASONING_FORMATS: list[ReasoningFormat | Sections] = [
    ReasoningFormat("think", "<think>", "</think>"),
    ReasoningFormat("mistral", "[THINK]", "[/THINK]"),
    ReasoningFormat("gemma", "<|channel>thought", "<channel|>"),
    ReasoningFormat("kimi", "◁think▷", "◁/think▷"),
    Sections(
        "harmony",
        openers=("<|message|>",),
        closer="<|end|>",
        tokens=("<|start|>", "<|channel|>"),
        route=_harmony_part,
        answer="<|channel|>final<|message|>",
        calls=ToolFormat(
            "harmony",
            "",
            "",
            readers.harmony,
            tokens=("<|constrain|>",),
            begin=_named("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>"),
        ),
    ),
    Sections(
        "muse",
        openers=("<|message|>",),
        closer="<|eom|>",
        tokens=("<|start|>",),
        route=_muse_part,
        answer=" to=user<|message|>",
        calls=ToolFormat("muse", "", "", readers.muse, begin=lambda name: name and f" to={name}<|message|>"),
    ),
    Sections(
        "inkling",
        openers=("<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"),
        closer="<|end_message|>",
        tokens=("<|message_model|>",),
        route=_inkling_part,
        answer="<|content_text|>",
        calls=ToolFormat(
            "inkling",
            "",
            "",
            readers.inkling,
            begin=lambda name: name and f'{name}<|content_invoke_tool_json|>{{"name":{_json(name)},"args":',
        ),
    ),
]

_LFM = ToolFormat(
    "lfm",
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    readers.python,
    begin=_named("[", "("),
    write=lambda calls: f"[{', '.join(starmap(_python_call, calls))}]",
    cues=("<|tool_call_start|>",),
)
_DEEPSEEK = ToolFormat(
    "deepseek-v3.1",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    readers.deepseek,
    tokens=("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
    begin=_named("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"),
    write=lambda calls: "".join(
        f"<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{_json(value)}<｜tool▁call▁end｜>" for name, value in calls
    ),
)
_FENCED = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>"

TOOL_FORMATS = [
    ToolFormat(
        "json",
        "<tool_call>",
        "</tool_call>",
        readers.json_object,
        begin=_json_head("\n", "arguments"),
        write=lambda calls: "</tool_call>\n<tool_call>".join(
            f"\n{_json({'name': name, 'arguments': value})}\n" for name, value in calls
        ),
        cues=("<tool_call>", "arguments"),
    ),
    ToolFormat(
        "xml",
        "<tool_call>",
        "</tool_call>",
        readers.xml,
        begin=lambda name: "\n<function" + (f"={name}>\n" if name else ""),
    ),
    ToolFormat(
        "glm",
        "<tool_call>",
        "</tool_call>",
        readers.key_values,
        tokens=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        begin=_named("", ""),
    ),
    ToolFormat("llama3", "", "", readers.bare_json, begin=_json_head("", "parameters")),
    ToolFormat(
        "mistral",
        "[TOOL_CALLS]",
        "",
        readers.mistral,
        tokens=("[ARGS]", "[CALL_ID]"),
        begin=_named("", ""),
        call_id=_nine_characters,
    ),
    ToolFormat(
        "mistral-list",
        "[TOOL_CALLS]",
        "",
        readers.json_object,
        begin=_json_head("[", "arguments"),
        call_id=_nine_characters,
    ),
    ToolFormat(
        "gemma",
        "<|tool_call>",
        "<tool_call|>",
        readers.gemma,
        tokens=(GEMMA_QUOTE,),
        begin=_named("call:", "{"),
    ),
    ToolFormat(
        "kimi",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        readers.kimi,
        tokens=("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
        begin=_named("<|tool_call_begin|>functions.", ":"),
        call_id=lambda name, tag: f"functions.{name}:{tag}",
    ),
    _LFM,
    replace(_LFM, name="lfm-unescaped", read=readers.unescaped_python, write=None, cues=()),
    ToolFormat("olmo", "<function_calls>", "</function_calls>", readers.python, begin=_named("", "(")),
    replace(
        _DEEPSEEK,
        name="deepseek-v3",
        read=readers.fenced_deepseek,
        begin=_named(_FENCED, "\n```json\n"),
        write=lambda calls: "\n".join(
            f"{_FENCED}{name}\n```json\n{_json(value)}\n```<｜tool▁call▁end｜>" for name, value in calls
        ),
        cues=(_DEEPSEEK.opener, "```json"),
    ),
    _DEEPSEEK,
    _invocations("deepseek-v3.2", "｜DSML｜function_calls", "｜DSML｜"),
    _invocations("deepseek-v4", "｜DSML｜tool_calls", "｜DSML｜"),
    _invocations("deepseek-v4.1", "｜DSML｜ calls", "｜DSML｜ "),
    _invocations("minimax", "minimax:tool_call", ""),
]


def tool_format(choice: str) -> ToolFormat:
    """The format that `--tool-format` names."""
    sections = [form.calls for form in REASONING_FORMATS if isinstance(form, Sections)]
    known = {form.name: form for form in (*TOOL_FORMATS, *sections)}
    found = load_object(choice) if ":" in choice else known.get(choice)
    if not isinstance(found, ToolFormat):
        raise SetupError(
            f"{choice!r} is not a tool format. Give one of {', '.join(known)}, "
            "or module:name for a rolltap.ToolFormat of your own."
        )
    return found
