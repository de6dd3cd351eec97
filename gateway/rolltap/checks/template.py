"""What probing found in a chat template, and the rows that a sample conversation leaves."""

from typing import Literal, NamedTuple

import pyarrow as pa

from rolltap.chat import Message, ToolCall
from rolltap.config import GatewayConfig
from rolltap.server.rehearsal import rehearsal
from rolltap.templates.probe import samples
from rolltap.templates.probe.prober import parses_back
from rolltap.templates.template import Template
from rolltap.vision.prompts import no_images

_PARAMETERS = {"type": "object", "properties": {"item": {"type": "string", "description": "What to weigh."}}}
_TOOL = {"name": "weigh", "description": "Weighs an item.", "parameters": _PARAMETERS}
_CALL = ToolCall("call", "weigh", '{"item": "pear"}')
_TOOL_ROUND = [
    Message("assistant", reasoning="I should weigh it.", tool_calls=(_CALL,)),
    Message("tool", "weight=180g", tool_call_id=_CALL.id),
]
_QUESTION = Message("user", "How heavy is a pear?")
_REST = [
    Message("assistant", "About 180 g.", "That is the answer."),
    Message("user", "And two?"),
    Message("assistant", "About 360 g.", "Twice that."),
]


class Finding(NamedTuple):
    topic: str
    # With a warning or a fault, it says what to do.
    text: str
    # A fault means that training would go wrong.
    verdict: Literal["ok", "warning", "fault"] = "ok"


def template_findings(model: str, template: Template) -> list[Finding]:
    output = template.output_format
    traits = template.renderer.traits
    vocabulary = template.vocabulary
    stops = (f"{vocabulary.decode([token_id])} ({token_id})" for token_id in sorted(output.stop_ids))
    instructions = "as system messages" if traits.leading_system else "in the first user message"
    later = "" if traits.later_system else "; later ones as user messages in <system> tags"
    return [
        Finding("tokenizer", f"{vocabulary.size:,} tokens, digest {vocabulary.digest[:12]}"),
        Finding("turn ends at", ", ".join(stops)),
        Finding("instructions", instructions + later),
        Finding("reasoning", output.reasoning.name if output.reasoning else "none"),
        _tools(template),
        Finding(
            "images", f"refused, as {reason}" if (reason := no_images(model, template.renderer)) else "taken"
        ),
        Finding("each turn renders", "only what it adds")
        if traits.window
        else Finding("each turn renders", "the whole history, which is exact but costs more CPU", "warning"),
    ]


def _tools(template: Template) -> Finding:
    output = template.output_format
    traits = template.renderer.traits
    if template.no_tools:
        fix = "If it should call tools, pass --chat-template FILE or --tool-format."
        return Finding("tool calls", f"refused, as {template.no_tools}. {fix}", "warning")
    name = output.calls.name if output.calls else "the tokenizer's response_template"
    if not parses_back(template.renderer, output, [samples.ASK], samples.CALL, samples.TOOLS):
        text = f"the template asks for calls that the format {name} cannot read. Leave out --tool-format, or "
        return Finding("tool calls", text + "pass a --chat-template that matches it.", "fault")
    notes = {
        "Rolltap lists the tools": traits.describe_tools,
        "Rolltap writes past calls": traits.inline_calls,
        "one call a reply": not traits.parallel_calls,
    }
    return Finding("tool calls", "; ".join([name, *(note for note, holds in notes.items() if holds)]))


async def sample_conversation(template: Template, config: GatewayConfig) -> pa.Table:
    """The rows that the conversation leaves."""
    script = [_QUESTION, *(() if template.no_tools else _TOOL_ROUND), *_REST]
    tools = [] if template.no_tools else [{"type": "function", "function": _TOOL}]
    spoken = [at for at, message in enumerate(script) if message.role == "assistant"]
    async with rehearsal(template, config) as stage:
        return await stage.rows(
            [one.as_json() for one in script], tools, spoken, "The sample conversation failed"
        )
