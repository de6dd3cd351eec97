"""Turns what a request asks of the reply's shape into sampling parameters."""

from msgspec import structs

from rolltap.chat import ChatRequest
from rolltap.engines.base import Generation
from rolltap.templates.template import Template


def steer(template: Template, generation: Generation, request: ChatRequest) -> Generation:
    """Add what ends the turn, and what `tool_choice` and `parallel_tool_calls` ask of sampling."""
    grammar, added = template.grammar, template.vocabulary.added
    sampling, choice, escape = generation.sampling, request.tool_choice, None
    if (calls := grammar.calls) and request.setup.tools:
        if choice.mode == "none" and calls.opener in added:
            bias = (sampling.logit_bias or {}) | {added[calls.opener]: -100.0}
            sampling = structs.replace(sampling, logit_bias=bias)
        elif choice.mode == "required":
            sampling = structs.replace(sampling, json_schema=None)
        elif choice.mode == "auto" and sampling.json_schema:
            escape = calls.opener or calls.begin(None)
    one_call = template.ends_at_one_call(request)
    closer = added.get(calls.closer) if calls and one_call else None
    return structs.replace(
        generation,
        sampling=sampling,
        stop_ids=grammar.stop_ids if closer is None else grammar.stop_ids | {closer},
        tentative_stop_id=None if closer in grammar.stop_ids else closer,
        # A closing marker that has no token of its own is found by the parser alone.
        stream=request.stream or (one_call and closer is None),
        alternatives=request.logprobs or 0,
        schema_escape=escape,
    )
