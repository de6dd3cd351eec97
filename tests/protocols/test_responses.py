import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.rig import WEIGH, call_text, failing_late, system, think, user

TOOLS = [{"type": "function", "strict": False} | WEIGH["function"]]
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "[a-z]+"}
PATCH = {"type": "custom", "name": "patch", "description": "Apply it.", "format": GRAMMAR}
CODEX = {"originator": "codex_exec"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def ask(client, items, stream=False, **options):
    """A response that has passed the SDK's types. A stream's events must add up to it."""
    response = client.responses.create(model="any", input=items, stream=stream, **options)
    if stream:
        events = [EVENT.validate_python(event.to_dict()) for event in response]
        response = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].response.id, events[-1].type) == (response.id, f"response.{response.status}")
        assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
        for item in response.output:
            joined = "".join(e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id)
            fields = item.to_dict()
            assert joined == (fields.get("arguments") or fields.get("input") or item.content[0].text)
    return Response.model_validate(response.to_dict())


def result(call, text):
    return {"type": f"{call.type}_output", "call_id": call.call_id, "output": text}


def test_a_tool_task_leaves_one_row_with_or_without_the_reasoning(rig, stream):
    rig.say(think("Both.", f"Weighing 🧭\n{call_text(item='pear')}\n{call_text(item='plum')}"))
    rig.say(think("Add.", "240 g"), "480 g")
    options = {"tools": TOOLS, "instructions": "Be brief."}
    history = [{"role": "developer", "content": [{"type": "input_text", "text": "Use grams."}]}, user("go")]
    first = ask(rig.client(), history, stream, **options)
    thought, _, pear, plum = first.output
    assert (thought.content[0].text, first.output_text, plum.arguments) == (
        "Both.",
        "Weighing 🧭",
        '{"item": "plum"}',
    )
    assert rig.prompt() == rig.plain_render(
        [system("Be brief."), system("Use grams."), user("go")], tools=[WEIGH]
    )

    history += [*first.output, result(plum, "60 g"), result(pear, [{"type": "input_text", "text": "180 g"}])]
    second = ask(rig.client(), history, stream, **options)
    assert rig.prompt().index("180 g") < rig.prompt().index("60 g")
    third = ask(rig.client(), [*history, second.output[-1], user("double it")], stream, **options)
    assert (third.usage.input_tokens, third.usage.output_tokens) == (
        len(rig.ledger[2].prompt),
        len(rig.ledger[2].ids),
    )
    assert len(rig.finish()) == 1


def test_custom_and_namespaced_tools(rig, stream):
    tools = [PATCH, {"type": "namespace", "name": "shop", "description": "The shop.", "tools": TOOLS}]
    calls = [
        call_text("patch", input='{"a": 1}'),
        call_text("patch", a=1),
        call_text("shop__weigh", item="pear"),
    ]
    rig.say("\n".join(calls), "ok", "ok")
    first = ask(rig.client(), "go", stream, tools=tools)
    fitting, unfitting, weigh = first.output
    assert (fitting.type, fitting.input, unfitting.input) == ("custom_tool_call", '{"a": 1}', '{"a": 1}')
    assert (weigh.namespace, weigh.name) == ("shop", "weigh")
    assert "[a-z]+" in rig.prompt() and "The shop." in rig.prompt()

    results = [result(call, "done") for call in first.output]
    ask(rig.client(), [user("go"), *first.output, *results], stream, tools=tools)
    ask(rig.client(), results, stream, tools=tools, previous_response_id=first.id)
    assert [row["fork"] for row in rig.finish()] == [None, "resample"]


def test_a_previous_response_is_that_very_turn_and_survives_a_restart(rig):
    # The two read alike, and are cut into other tokens.
    rig.say(*["Counting crates carefully"] * 2, "b", "c")
    first, _ = (ask(rig.client(), [system("Own."), user("go")], instructions="One.") for _ in range(2))
    assert rig.ledger[0].ids != rig.ledger[1].ids
    rig.stop()
    rig.start()
    second = ask(rig.client(), "more", True, previous_response_id=first.id, instructions="One.")
    sampled = rig.ledger[0].prompt + rig.ledger[0].ids
    assert rig.ledger[2].prompt[: len(sampled)] == sampled

    ask(rig.client(), "last", previous_response_id=second.id)
    assert "One." not in rig.prompt() and all(words in rig.prompt() for words in ("Own.", "Counting", "more"))
    assert len(rig.finish()) == 3


def test_a_previous_response_stays_in_its_session(rig):
    rig.say("a", "a", "b")
    named, keyless = ask(rig.client(), "go"), ask(rig.client("EMPTY"), "go")
    for key, previous in [
        ("s2", named.id),
        ("EMPTY", named.id),
        ("s1", keyless.id),
        ("s1", "resp_0"),
        ("s1", "é"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            ask(rig.client(key), "more", previous_response_id=previous)
        assert caught.value.code == "previous_response_not_found"
    assert rig.http.get("/sessions/s2").status_code == 404

    response = rig.post({"input": "more", "previous_response_id": keyless.id}, "EMPTY", "/v1/responses")
    assert [len(row["turns"]) for row in rig.finish(response.headers["X-Rolltap-Session"])] == [2]


def test_a_retry_gets_the_same_response(rig, stream):
    rig.say(think("Hm.", "a"))
    first, again = (ask(rig.client(), "go", stream, extra_headers={"Idempotency-Key": "k"}) for _ in range(2))
    assert (again.id, again.output) == (first.id, first.output)


def test_truncation_and_overflow(make_rig, stream):
    rig = make_rig(engine={"window": 300})
    rig.say(call_text(item="a long name for a fruit"), "ok")
    cut = ask(rig.client(), "go", stream, tools=TOOLS, max_output_tokens=12)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.type for item in cut.output] == ["message"]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 300") as caught:
        ask(rig.client(), "a " * 300, stream)
    assert caught.value.code == "context_length_exceeded"
    ask(rig.client(), [user("go"), *cut.output, user("again")], stream, tools=TOOLS)
    assert len(rig.finish()) == 1


def test_the_sdks_helpers_and_a_failure_in_a_stream(rig):
    rig.say('{"grams": 240}', ' {"item": "pear"}}\n</tool_call>')
    total = pydantic.create_model("Total", grams=int)
    with rig.client().responses.stream(model="any", input="a", text_format=total) as events:
        assert events.get_final_response().output_parsed.grams == 240
    assert "grams" in rig.ledger[0].params["json_schema"]
    forced = ask(rig.client(), "b", tools=TOOLS, tool_choice={"type": "function", "name": "weigh"})
    assert forced.output[0].arguments == '{"item": "pear"}'

    say = rig.say(failing_late())
    events, seen = rig.client().responses.create(model="any", input="c", stream=True), []
    say.release.set()
    with pytest.raises(openai.APIError) as caught:
        seen.extend(events)
    assert (seen[-1].type, caught.value.code) == ("response.failed", "engine_error")


def test_what_codex_sends_and_needs(rig):
    rig.say("word " * 9)
    more = {"type": "additional_tools", "role": "developer", "tools": TOOLS}
    body = {
        "input": [more, user("go")],
        "tools": [{"type": "web_search"}],
        "max_output_tokens": 3,
        "stream": True,
    }
    body |= {"reasoning": {"effort": "low"}, "text": {"verbosity": "low"}}
    response = rig.post(body, path="/v1/responses", headers=CODEX)
    assert response.headers["X-Rolltap-Ignored"] == "text.verbosity, tools.web_search, reasoning.effort"
    assert rig.prompt() == rig.plain_render([user("go")], tools=[WEIGH])
    last = response.text.strip().rpartition("\n\n")[2]
    assert last.startswith("event: response.completed") and '"status":"incomplete"' in last


GO = {"input": "go"}
SAID = {"role": "assistant", "content": "a"}
BAD_REQUESTS = [
    (b'{"input": [', None, "not valid JSON"),
    ({}, "input", "empty"),
    ({"input": 5}, "input", "got `int`"),
    ({"input": ["hi"]}, "input[0]", "Expected `object`"),
    ({"input": [user("a"), {"role": "robot", "content": "b"}]}, "input[1].role", "'robot'"),
    ({"input": [user("a"), SAID, {"type": "function_call"}]}, "input[2].name", "needs its `name`"),
    ({"input": [{"type": "item_reference", "id": "x"}]}, "input[0]", "`store` is false"),
    ({"input": [{"type": "web_search_call"}]}, "input[0].type", "'web_search_call'"),
    ({"input": [user([{"type": "input_image", "file_id": "x"}])]}, "input[0].content[0]", "`image_url`"),
    ({"input": [{"type": "function_call_output", "call_id": "x", "output": ""}]}, "input", "no open call"),
    (GO | {"tools": [{"type": "web_search"}]}, "tools[0].type", "own tools"),
    (GO | {"tools": [WEIGH]}, "tools[0]", "needs its `name`"),
    (GO | {"tool_choice": {"type": "web_search"}}, "tool_choice.type", "web_search"),
    (GO | {"max_output_tokens": 0}, "max_output_tokens", ">= 1"),
    (GO | {"text": {"format": {"type": "json_schema"}}}, "text.format", "`schema`"),
    (GO | {"background": True}, "background", "cannot be honoured"),
    (GO | {"conversation": "c"}, "conversation", "previous_response_id"),
    (GO | {"truncation": "auto"}, "truncation", "cannot be honoured"),
    (GO | {"include": ["message.output_text.logprobs"]}, "include", "Chat Completions"),
]


def test_bad_requests_name_their_cause_and_record_nothing(rig):
    for body, param, words in BAD_REQUESTS:
        response = rig.post(body, path="/v1/responses")
        error = response.json()["error"]
        assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
        assert words in error["message"]
    assert rig.ledger == []
    assert rig.http.get("/sessions/s1").status_code == 404
