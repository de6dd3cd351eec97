"""The Chat Completions API, through the `openai` client."""

import json

import openai
import pydantic
import pytest

from tests.support import models
from tests.support.rig import WEIGH, ask, assistant, call_text, result, system, think, tool, user
from tests.support.scripted import Say


def arguments(message):
    return [json.loads(call["function"]["arguments"]) for call in message["tool_calls"]]


def foreign_call(text="{}", id="c1"):
    call = {"id": id, "type": "function", "function": {"name": "weigh", "arguments": text}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def test_parts_and_null_content_render_as_text(rig):
    rig.say("pong", "again")
    ping = user([{"type": "text", "text": "ping", "cache_control": {"type": "ephemeral"}}])
    rest = [foreign_call(), result({"id": "c1"}, [{"type": "text", "text": "4"}])]
    reply = rig.chat([ping, *rest], tools=[WEIGH])
    assert "<|im_start|>user\nping<|im_end|>\n<|im_start|>assistant\n<tool_call>" in rig.prompt()
    assert "None" not in rig.prompt()

    rig.chat([user("ping"), *rest, reply | {"audio": None, "x": 1}, user("more")], tools=[WEIGH])
    assert len(rig.finish()) == 1


@pytest.mark.parametrize(
    ("template", "leading", "late"),
    [
        ("qwen3", "<|im_start|>system\nB<|im_end|>", "<|im_start|>system\nlate<|im_end|>"),
        (None, "A\n\nB\n\n", "<|im_start|>user\n<system>\nlate\n</system><|im_end|>"),
    ],
)
def test_later_instructions_stay_in_place(make_rig, template, leading, late):
    rig = make_rig(template)
    rig.say(call_text(item="pear"), "done")
    messages = [system("A"), {"role": "developer", "content": "B"}, user("go")]
    reply = rig.chat(messages, tools=[WEIGH])
    rig.chat([*messages, reply, result(reply["tool_calls"][0], "4 kg"), system("late")], tools=[WEIGH])

    assert leading in rig.prompt(0)
    assert rig.prompt().index("4 kg") < rig.prompt().index(late)
    assert len(rig.finish()) == 1


def test_a_template_with_no_system_role_gets_it_in_the_user_turn(make_rig, tmp_path):
    rig = make_rig("gemma", models.with_added_tokens(tmp_path, ["<end_of_turn>", "<start_of_turn>"]))
    rig.say("a", "b")
    messages = [system("rules"), user("1")]
    rig.chat([*messages, rig.chat(messages), system("late"), user("2")])
    expected = [user("rules\n\n1"), assistant("a"), user("<system>\nlate\n</system>\n\n2")]
    assert rig.prompt() == rig.plain_render(expected)
    assert len(rig.finish()) == 1


@pytest.mark.parametrize(
    ("sampled", "echoed", "forks"),
    [
        ({"size": 2, "hot": False}, '{"hot":false,"size":2}', [None]),
        ({"size": 2.0}, '{"size":2}', [None]),
        ({}, "", [None]),
        ({"size": 2, "hot": False}, '{"hot":0,"size":2}', [None, "edited_reply"]),
        ({"size": 2}, '{"size":3}', [None, "edited_reply"]),
    ],
)
def test_arguments_match_by_value(rig, sampled, echoed, forks):
    rig.say(call_text(**sampled), "ok")
    reply = rig.chat([user("go")], tools=[WEIGH])
    reply["tool_calls"][0]["function"]["arguments"] = echoed
    rig.chat([user("go"), reply, result(reply["tool_calls"][0], "4")], tools=[WEIGH])
    assert [row["fork"] for row in rig.finish()] == forks


def test_parallel_results_are_put_in_call_order(rig, stream):
    rig.say(f"Weighing.\n{call_text(item='pear')}\n{call_text(item='plum')}", "ok", "bye")
    choice = rig.choice([user("go")], tools=[WEIGH], stream=stream)
    reply = choice["message"]
    a, b = reply["tool_calls"]
    assert (choice["finish_reason"], reply["content"]) == ("tool_calls", "Weighing.")
    assert arguments(reply) == [{"item": "pear"}, {"item": "plum"}]
    assert a["id"] != b["id"]

    messages = [user("go"), reply, result(b, "PLUM"), user("NOTE"), result(a, "PEAR")]
    rig.chat([*messages, rig.chat(messages, tools=[WEIGH]), user("thanks")], tools=[WEIGH])
    assert rig.prompt().index("PEAR") < rig.prompt().index("PLUM") < rig.prompt().index("NOTE")
    assert len(rig.finish()) == 1


def test_results_may_be_missing_but_not_unknown_or_repeated(rig):
    rig.say(call_text(item="pear") + call_text(item="plum"), "ok")
    reply = rig.chat([user("go")], tools=[WEIGH])
    first = result(reply["tool_calls"][0], "4")
    for results in ([first, first], [result({"id": "stranger"}, "4")]):
        with pytest.raises(openai.BadRequestError, match="answers no open call"):
            rig.chat([user("go"), reply, *results], tools=[WEIGH])
    rig.chat([user("go"), reply, first], tools=[WEIGH])
    assert len(rig.finish()) == 1


def test_xml_arguments_are_typed_by_the_schema(make_rig, stream):
    rig = make_rig("qwen3_coder")
    optional = {"anyOf": [{"type": "integer"}, {"type": "null"}]}
    string, integer = {"type": "string"}, {"type": "integer"}
    lock = tool("lock", code=string, pin=string, body=string, tries=integer, size=optional, wait=integer)
    values = {"code": "007", "pin": "42", "body": "  two\n", "tries": "3", "size": "5", "wait": ""}
    body = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    rig.say(f"<tool_call>\n<function=lock>\n{body}</function>\n</tool_call>", "ok")
    reply = rig.chat([user("go")], tools=[lock], stream=stream)
    assert arguments(reply) == [{"code": "007", "pin": "42", "body": "  two\n", "tries": 3, "size": 5}]
    rig.chat([user("go"), reply, result(reply["tool_calls"][0], "ok")], tools=[lock])
    assert len(rig.finish()) == 1


def test_a_malformed_call_comes_back_as_flagged_text(rig, stream):
    broken = '<tool_call>\n{"name": "weigh", "arguments": {item: pear}}\n</tool_call>'
    rig.say(broken, "sorry")
    choice = rig.choice([user("go")], tools=[WEIGH], stream=stream)
    assert (choice["message"], choice["malformed_call"]) == (assistant(broken), True)
    rig.chat([user("go"), choice["message"], user("again")], tools=[WEIGH])
    [row] = rig.finish()
    assert json.loads(row["messages"])[1]["malformed_call"] is True


def test_truncation_offers_no_partial_call(rig, stream):
    partial = '<tool_call>\n{"name": "weigh", "arguments": {"colour": "gr'
    ids = rig.tokenizer.encode(partial)
    rig.say(ids + rig.tokenizer.encode('een"}}\n</tool_call>'), "ok")
    choice = rig.choice([user("go")], tools=[WEIGH], max_tokens=len(ids), stream=stream)
    assert (choice["finish_reason"], choice["message"]) == ("length", assistant(partial))

    broken = [foreign_call('{"colour": "gr'), result({"id": "c1"}, "bad JSON")]
    assert rig.chat([user("go"), choice["message"], user("again"), *broken], tools=[WEIGH])["content"] == "ok"
    assert len(rig.finish()) == 1


def test_unclosed_thinking_stays_reasoning(rig, stream):
    rig.say(rig.tokenizer.encode(think("one two three four", "x")))
    choice = rig.choice([user("go")], max_completion_tokens=4, stream=stream)
    assert choice["finish_reason"] == "length"
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("one two", "")
    assert rig.finish()[0]["status"] == "truncated"


def test_overflow_is_the_error_that_frameworks_know(make_rig, stream):
    rig = make_rig(engine={"window": 100})
    with pytest.raises(openai.BadRequestError, match="maximum context length is 100 tokens") as caught:
        rig.chat([user("a" + " a" * 92)], stream=stream)
    assert caught.value.code == "context_length_exceeded"
    assert "101 tokens" in caught.value.message
    assert rig.ledger == []

    rig.say("word " * 40)
    assert rig.choice([user("a" + " a" * 81)], max_tokens=50, stream=stream)["finish_reason"] == "length"
    assert (len(rig.ledger[0].prompt), rig.ledger[0].params["max_new_tokens"]) == (90, 10)
    assert len(rig.finish()[0]["turns"]) == 1


def test_usage_counts_tool_results_and_restored_thinking(rig):
    rig.say(think("long " * 50, call_text(item="x")), "ok", "ok")
    reply = rig.chat([user("go")], tools=[WEIGH])
    messages = [
        user("go"),
        {"role": "assistant", "tool_calls": reply["tool_calls"]},
        result(reply["tool_calls"][0], "4"),
    ]
    create = rig.client().chat.completions.create
    whole = create(model="m", messages=messages, tools=[WEIGH])
    *_, last = create(
        model="m", messages=messages, tools=[WEIGH], stream=True, stream_options={"include_usage": True}
    )
    for usage, entry in zip((whole.usage, last.usage), rig.ledger[1:], strict=True):
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(entry.prompt), len(entry.ids))
        assert usage.total_tokens == len(entry.prompt + entry.ids)
    assert rig.prompt().count("long") == 50


@pytest.mark.parametrize("incremental", [False, True])
def test_deltas_join_to_the_whole_reply_and_split_nothing(make_rig, incremental):
    rig = make_rig(engine={"incremental": incremental})
    text = think("north 🧭 é", f"Go 🧭🧭 日本語 <b>\n{call_text(item='🧭')}")
    assert len(rig.tokenizer.encode("🧭")) > 1
    rig.say(text, text)
    whole, streamed = (rig.chat([user("go")], tools=[WEIGH], stream=flag) for flag in (False, True))
    streamed["tool_calls"][0]["id"] = whole["tool_calls"][0]["id"]
    assert streamed == whole
    assert (whole["reasoning"], whole["content"], arguments(whole)) == (
        "north 🧭 é",
        "Go 🧭🧭 日本語 <b>",
        [{"item": "🧭"}],
    )
    rig.finish()


def test_deltas_leave_while_the_engine_samples_and_calls_wait_for_the_journal(rig):
    ids = rig.tokenizer.encode(f"Early words\n{call_text(item='pear')}")
    say = rig.say(Say(ids, hold_after=len(ids)))
    chunks = rig.client().chat.completions.create(
        model="m", messages=[user("go")], tools=[WEIGH], stream=True
    )
    seen = ""
    while seen != "Early words":
        seen += next(chunks).choices[0].delta.content
    assert rig.summary()["turns"] == 0
    say.release.set()
    assert next(chunks).choices[0].delta.tool_calls
    assert rig.summary()["turns"] == 1
    list(chunks)


def test_the_sdks_stream_helper_and_parser_accept_replies(rig):
    class City(pydantic.BaseModel):
        name: str

    rig.say(think("hm", call_text(item="pear")), '{"name": "Paris"}')
    with rig.client().chat.completions.stream(model="m", messages=[user("go")], tools=[WEIGH]) as events:
        assert events.get_final_completion().choices[0].message.tool_calls[0].function.name == "weigh"
    parsed = rig.client().chat.completions.parse(model="m", messages=[user("city?")], response_format=City)
    assert parsed.choices[0].message.parsed == City(name="Paris")
    assert json.loads(rig.ledger[-1].params["json_schema"])["required"] == ["name"]


def test_a_stop_string_trims_the_text_and_keeps_the_tokens(rig, stream):
    rig.say("one two Observation: three", "ok")
    choice = rig.choice([user("go")], stop=["servation:"], stream=stream)
    assert (choice["message"]["content"], choice["finish_reason"]) == ("one two Ob", "stop")
    rig.chat([user("go"), choice["message"], user("more")])
    [row] = rig.finish()
    assert rig.trained_text(row) == "one two Observation:ok<|im_end|>"


def test_n_gives_sibling_turns_with_their_own_seeds(rig, stream):
    rig.say("red", "green", "blue", "ok")
    choices = ask(rig.client(), [user("colour?")], n=3, seed=7, stream=stream)
    assert sorted(choice["message"]["content"] for choice in choices) == ["blue", "green", "red"]
    assert sorted(entry.params["sampling_seed"] for entry in rig.ledger) == [7, 8, 9]
    rig.chat([user("colour?"), choices[1]["message"], user("why?")])
    assert [row["fork"] for row in rig.finish()] == [None, "resample", "resample"]


def test_logprobs_are_the_engines(rig, stream):
    rig.say("go 🧭")
    tokens = rig.choice([user("go")], logprobs=True, top_logprobs=2, stream=stream)["logprobs"]["content"]
    assert [token["logprob"] for token in tokens] == rig.ledger[0].logprobs
    assert bytes(byte for token in tokens for byte in token["bytes"]).decode() == "go 🧭<|im_end|>"
    assert all([other["logprob"] for other in t["top_logprobs"]] == [t["logprob"], -99] for t in tokens)


def test_required_tool_choice_prefills_a_call_that_is_not_trained(rig, stream):
    rig.say(' "weigh", "arguments": {"item": "pear"}}\n</tool_call>', "ok")
    reply = rig.chat([user("go")], tools=[WEIGH], tool_choice="required", stream=stream)
    assert arguments(reply) == [{"item": "pear"}]
    rig.chat([user("go"), reply, result(reply["tool_calls"][0], "4")], tools=[WEIGH])
    [row] = rig.finish()
    assert call_text(item="pear") in rig.text(row["token_ids"])
    assert "<tool_call>" not in rig.trained_text(row)


def test_a_named_tool_is_called_once_after_closing_prefilled_thinking(make_rig):
    rig = make_rig("qwen3_thinking_2507")
    rig.say(' {"item": "pear"}}\n</tool_call>\n' + call_text("other"))
    choice = {"type": "function", "function": {"name": "weigh"}}
    reply = rig.chat([user("go")], tools=[tool("other"), WEIGH], tool_choice=choice)
    assert [call["function"]["name"] for call in reply["tool_calls"]] == ["weigh"]
    assert rig.prompt().endswith('</think>\n\n<tool_call>\n{"name": "weigh", "arguments":')
    rig.finish()


def test_parallel_calls_can_be_turned_off(rig):
    rig.say(call_text(item="pear") + call_text(item="plum"), "ok")
    reply = rig.chat([user("go")], tools=[WEIGH], parallel_tool_calls=False)
    assert arguments(reply) == [{"item": "pear"}]
    rig.chat([user("go"), reply, result(reply["tool_calls"][0], "4")], tools=[WEIGH])
    assert "</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>" in rig.prompt()
    assert len(rig.finish()) == 1


def test_tool_choice_none_bans_calls_and_keeps_the_row(rig):
    rig.say(call_text(item="pear"), "4 kg")
    reply = rig.chat([user("go")], tools=[WEIGH])
    rig.chat([user("go"), reply, result(reply["tool_calls"][0], "4")], tools=[WEIGH], tool_choice="none")
    assert rig.ledger[1].params["logit_bias"] == {
        str(rig.tokenizer.convert_tokens_to_ids("<tool_call>")): -100
    }
    [row] = rig.finish()
    assert "logit_bias" in json.loads(row["turns"][1]["sampling"])


def test_template_arguments_reach_the_template(rig):
    rig.say("a", "b")
    rig.chat([user("go")], extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    rig.chat([user("go")], reasoning_effort="none")
    assert rig.prompt(0) == rig.prompt(1) == rig.plain_render([user("go")], enable_thinking=False)


def test_an_effort_that_the_template_cannot_follow_is_reported(rig, caplog):
    rig.say("ok", "ok")
    for _ in range(2):
        response = rig.post({"messages": [user("go")], "reasoning_effort": "high"})
        assert response.headers["X-Rolltap-Ignored"] == "reasoning_effort"
    assert rig.prompt() == rig.plain_render([user("go")])
    assert caplog.text.count("`reasoning_effort`, which has no effect") == 1


def test_harmless_fields_are_ignored_and_models_are_listed(rig):
    rig.say("ok")
    extras = {"user": "u", "store": True, "metadata": {"a": "b"}, "novel": [1], "best_of": 1, "tools": None}
    assert rig.post({"messages": [user("go")], "temperature": None} | extras).status_code == 200
    assert [model.id for model in rig.client().models.list()] == [models.SMOLLM3]


GO = {"messages": [user("go")]}
BAD_REQUESTS = [
    (b'{"messages": [', None, "not valid JSON"),
    (b"", None, "not valid JSON"),
    (b'{"messages": [{"role": "user", "content": "\xff"}]}', "messages[0]", "not valid JSON"),
    (b'{"messages": [' + b"[" * 100_000, None, "not valid JSON"),
    ([], None, "Expected `object`"),
    ({}, None, "messages"),
    ({"messages": []}, "messages", "empty"),
    ({"messages": "hi"}, "messages", "Expected `array`"),
    ({"messages": ["hi"]}, "messages[0]", "Expected `object`"),
    ({"messages": [user("a"), {"role": "robot", "content": "b"}]}, "messages[1].role", "'robot'"),
    ({"messages": [user(5)]}, "messages[0].content", "got `int`"),
    ({"messages": [user([{"type": "input_audio"}])]}, "messages[0].content[0]", "text or images"),
    ({"messages": [user([{"type": "image_url"}])]}, "messages[0].content[0]", "`image_url.url`"),
    ({"messages": [user([{"type": "text"}])]}, "messages[0].content[0]", "needs its text"),
    (GO | {"temperature": "hot"}, "temperature", "got `str`"),
    (GO | {"temperature": -1}, "temperature", ">= 0"),
    (GO | {"max_tokens": 0}, "max_tokens", ">= 1"),
    (GO | {"n": 0}, "n", ">= 1"),
    (GO | {"stop": [""]}, "stop[0]", "length >= 1"),
    (GO | {"top_logprobs": 2}, "top_logprobs", "needs `logprobs`"),
    (GO | {"logit_bias": {"999999999": 1}}, "logit_bias", "not a token ID"),
    (GO | {"tools": [{"type": "web_search"}]}, "tools[0].type", "web_search"),
    (GO | {"tool_choice": "required"}, "tool_choice", "no `tools`"),
    (GO | {"tools": [WEIGH], "tool_choice": tool("other")}, "tool_choice", "'other'"),
    (GO | {"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
    (GO | {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages", "cannot be honoured"),
    (GO | {"min_tokens": 5}, "min_tokens", "cannot be honoured"),
    (GO | {"guided_regex": "a+"}, "guided_regex", "cannot be honoured"),
    (GO | {"functions": [{"name": "f"}]}, "functions", "use `tools`"),
]


def test_bad_requests_name_their_cause_and_record_nothing(rig):
    for body, param, words in BAD_REQUESTS:
        response = rig.post(body)
        error = response.json()["error"]
        assert (response.status_code, error["type"], error["param"]) == (
            400,
            "invalid_request_error",
            param,
        ), error
        assert words in error["message"]
    assert rig.ledger == []
    assert rig.http.get("/sessions/s1").status_code == 404
    assert list(rig.store.rglob("*.arrows")) == []


def test_tools_are_refused_by_a_template_that_would_ignore_them(make_rig):
    rig = make_rig(None, models.SMOLLM2)
    with pytest.raises(openai.BadRequestError, match="does not show tools"):
        rig.chat([user("go")], tools=[WEIGH])
