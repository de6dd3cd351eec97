import anthropic
import pydantic
import pytest

from tests.support import models
from tests.support.rig import WEIGH, call_text, failing_late, system, think, user

TOOLS = [{"name": "weigh", "description": "weigh", "input_schema": WEIGH["function"]["parameters"]}]
THINKING = {"type": "adaptive"}


def ask(client, messages, stream=False, **options):
    options = {"model": "any", "max_tokens": 1000, "messages": messages} | options
    if not stream:
        return client.messages.create(**options)
    with client.messages.stream(**options) as events:
        return events.get_final_message()


def echo(message):
    return {"role": "assistant", "content": message.content}


def text(words, **fields):
    return {"type": "text", "text": words} | fields


def result(call, content, **fields):
    return {"type": "tool_result", "tool_use_id": call.id, "content": content} | fields


def test_a_tool_task_with_thinking_leaves_one_row(rig, stream):
    # This checks each reply and event against the SDK's types.
    client, options = rig.anthropic(_strict_response_validation=True), {"tools": TOOLS, "thinking": THINKING}
    rig.say(think("Both.", f"Weighing 🧭\n{call_text(item='pear')}\n{call_text(item='plum')}"), "240 g")
    question = [user([text("go", cache_control={"type": "ephemeral"})])]
    first = ask(client, question, stream, system="x-anthropic-billing-header: cch=1;\nBe brief.", **options)
    thought, said, pear, plum = first.content
    assert (thought.thinking, said.text, first.stop_reason) == ("Both.", "Weighing 🧭", "tool_use")
    assert (pear.name, pear.input, plum.input) == ("weigh", {"item": "pear"}, {"item": "plum"})
    assert rig.prompt() == rig.plain_render([system("Be brief."), user("go")], tools=[WEIGH])

    results = [result(plum, [text("no scale")], is_error=True), text("note"), result(pear, "180 g")]
    history = [user("go"), echo(first), user(results), system("Now add.")]
    options["system"] = [text("x-anthropic-billing-header: cch=2;"), text("Be brief.")]
    count = client.messages.count_tokens(model="any", messages=history, **options).input_tokens
    second = ask(client, history, stream, **options)
    assert (second.content[0].text, second.stop_reason) == ("240 g", "end_turn")
    places = [rig.prompt().index(words) for words in ("180 g", "Error:\nno scale", "note", "Now add.")]
    assert places == sorted(places)
    assert second.usage.input_tokens == count == len(rig.ledger[1].prompt)
    assert second.usage.output_tokens == len(rig.ledger[1].ids)
    assert len(rig.finish()) == 1


def test_thinking_is_shown_only_on_request_and_can_be_turned_off(rig, stream):
    client = rig.anthropic()
    rig.say(think("Add them.", "7"), "14", "7")
    first = ask(client, [user("2+5?")], stream)
    assert [block.text for block in first.content] == ["7"]
    history = [user("2+5?"), echo(first), user("double it")]
    count = client.messages.count_tokens(model="any", messages=history).input_tokens
    ask(client, history, stream)
    assert "Add them." in rig.prompt() and count == len(rig.ledger[1].prompt)
    ask(client, [user("2+5?")], stream, thinking={"type": "disabled"})
    assert rig.prompt() == rig.plain_render([user("2+5?")], enable_thinking=False)


def test_each_way_of_stopping(rig, stream):
    client = rig.anthropic()
    rig.say("one END two", call_text(item="a long name for a fruit"), think("word " * 30, "7"))
    stopped = ask(client, [user("a")], stream, stop_sequences=["END"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "one ",
        "stop_sequence",
        "END",
    )
    cut = ask(client, [user("b")], stream, tools=TOOLS, max_tokens=12)
    assert ([block.type for block in cut.content], cut.stop_reason) == (["text"], "max_tokens")
    cut = ask(client, [user("c")], stream, thinking=THINKING, max_tokens=12)
    assert cut.content[0].thinking.startswith("word") and cut.stop_reason == "max_tokens"

    rig.say("ok")
    ask(client, [user("c"), echo(cut), user("go on")], stream, thinking=THINKING)
    assert len(rig.finish()) == 3


def test_tool_choice_structured_output_and_what_has_no_effect(rig):
    client = rig.anthropic()
    rig.say(' {"item": "pear"}}\n</tool_call>\n' + call_text(item="plum"), '{"grams": 240}', "ok")
    forced = ask(client, [user("a")], tools=TOOLS, tool_choice={"type": "tool", "name": "weigh"})
    assert ([block.input for block in forced.content], forced.stop_reason) == ([{"item": "pear"}], "tool_use")

    total = pydantic.create_model("Total", grams=int)
    parsed = client.messages.parse(model="any", max_tokens=99, messages=[user("b")], output_format=total)
    assert parsed.parsed_output.grams == 240 and "grams" in rig.ledger[1].params["json_schema"]

    hints = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "output_config": {"effort": "max"}}
    response = rig.post(
        {"messages": [user("c")], "max_tokens": 10**6} | hints, path="/v1/v1/messages?beta=true"
    )
    assert response.headers["X-Rolltap-Ignored"] == "thinking.budget_tokens, output_config.effort"
    assert rig.ledger[2].params["max_new_tokens"] == rig.engine.window - len(rig.ledger[2].prompt)
    assert [model.display_name for model in client.models.list()] == [models.SMOLLM3]


def test_errors_have_anthropics_shape(make_rig):
    rig = make_rig(engine={"window": 100}, admin_key="admin")
    with pytest.raises(anthropic.AuthenticationError) as caught:
        ask(rig.anthropic(), [user("a")])
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "authentication_error",
    )

    client, long = rig.anthropic(rig.open()["api_key"]), [user("a" + " a" * 92)]
    assert client.messages.count_tokens(model="any", messages=long).input_tokens == 101
    for stream in (False, True):
        with pytest.raises(anthropic.BadRequestError) as caught:
            ask(client, long, stream)
        assert caught.value.body["error"]["message"] == "prompt is too long: 101 tokens > 100 maximum"

    say = rig.say(failing_late())
    with client.messages.stream(model="any", max_tokens=50, messages=[user("a")]) as events:
        assert next(events).message.usage.input_tokens == len(rig.ledger[0].prompt)
        say.release.set()
        with pytest.raises(anthropic.APIStatusError) as caught:
            events.until_done()
    assert caught.value.body["error"]["type"] == "api_error"


GO = {"messages": [user("go")]}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
BAD_REQUESTS = [
    (b'{"messages": [', None, "not valid JSON"),
    ({"messages": []}, "messages", "empty"),
    ({"messages": [user("a"), {"role": "tool", "content": "b"}]}, "messages[1].role", "'tool'"),
    ({"messages": [user([PDF])]}, "messages[0].content[0]", "text source"),
    (
        {"messages": [user([{"type": "image", "source": {"type": "file"}}])]},
        "messages[0].content[0]",
        "base64",
    ),
    ({"messages": [user([{"type": "tool_result", "tool_use_id": "x"}])]}, "messages", "no open call"),
    ({"messages": [{"role": "assistant", "content": [PDF]}]}, "messages[0].content[0]", "'document'"),
    ({"messages": [{"role": "assistant", "content": "{"}]}, "messages", "can be continued"),
    (GO | {"system": 5}, "system", "got `int`"),
    (GO | {"max_tokens": 0}, "max_tokens", ">= 1"),
    (GO | {"stop_sequences": [""]}, "stop_sequences[0]", "length >= 1"),
    (GO | {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type", "own tools"),
    (GO | {"tools": [{"name": "f"}]}, "tools[0]", "input_schema"),
    (GO | {"tool_choice": {"type": "any"}}, "tool_choice", "no `tools`"),
    (GO | {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice", "'other'"),
    (GO | {"mcp_servers": [{}]}, "mcp_servers", "cannot be honoured"),
    (GO | {"thread": {"type": "create"}}, "thread", "whole conversation"),
    (GO | {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management", "compact"),
]


def test_bad_requests_name_their_cause_and_counting_opens_no_session(rig):
    for body, param, words in BAD_REQUESTS:
        response = rig.post(body, path="/v1/messages")
        error = response.json()["error"]
        assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
        assert words in error["message"]
    assert rig.post(GO, path="/v1/messages/batches").json()["error"]["type"] == "not_found_error"
    assert rig.post(GO, path="/sessions/s1/v1/messages/count_tokens").json() == {"input_tokens": 9}
    assert rig.ledger == []
    assert rig.http.get("/sessions/s1").status_code == 404
