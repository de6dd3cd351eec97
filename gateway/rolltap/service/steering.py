"""Turns what a request asks of the reply's shape into sampling parameters."""

from msgspec import structs

from rolltap.chat import ChatRequest
from rolltap.engines.base import Generation
from rolltap.engines.sampler import Limits
from rolltap.templates.template import Template

# An engine that cannot find stop strings samples on to the end of the burst in which one falls.
_INTERVAL_WITH_STOPS = 8


def steer(template: Template, generation: Generation, request: ChatRequest, limits: Limits) -> Generation:
    """Add what ends the turn, and what `tool_choice` and `parallel_tool_calls` ask of sampling."""
    grammar, added = template.grammar, template.vocabulary.added
    sampling, stop_ids, choice, escape = generation.sampling, grammar.stop_ids, request.tool_choice, None
    if (calls := grammar.calls) and request.setup.tools:
        if choice.mode == "none" and calls.opener in added:
            bias = (sampling.logit_bias or {}) | {added[calls.opener]: -100.0}
            sampling = structs.replace(sampling, logit_bias=bias)
        elif choice.mode == "required":
            sampling = structs.replace(sampling, json_schema=None)
        elif choice.mode == "auto" and sampling.json_schema:
            escape = calls.opener or calls.begin(None)
        single = choice.mode != "none" and (choice.name or not choice.parallel)
        if single and calls.closer in added:
            stop_ids |= {added[calls.closer]}
        elif single and calls.closer:
            sampling = structs.replace(sampling, stop=(*(sampling.stop or ()), calls.closer))
    gateway_stops = bool(sampling.stop) and not limits.stop_strings
    interval = generation.stream_interval
    return structs.replace(
        generation,
        sampling=sampling,
        stop_ids=stop_ids,
        stream=request.stream or gateway_stops,
        stream_interval=min(interval, _INTERVAL_WITH_STOPS) if gateway_stops else interval,
        alternatives=request.logprobs or 0,
        schema_escape=escape,
    )
