"""What holds across the three APIs, and the quirks of particular clients."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from rolltap.chat import ChatRequest, Image, Message, TemplateInputs
from rolltap.protocols.base import Context
from rolltap.protocols.chat_completions import ChatCompletions
from rolltap.protocols.messages import Messages
from rolltap.protocols.quirks import label_of
from rolltap.protocols.responses import Responses
from rolltap.sampling import Sampling
from rolltap.server import relay
from tests.support import vision
from tests.support.rig import WEIGH, assistant, call_text, think, user, wait_until
from tests.support.scripted import Say

URL = "data:image/png;base64,AAAA"
CLAUDE = {"user-agent": "claude-cli/2.1.358 (external, cli)"}
TOOL = {"name": "weigh", "description": "weigh", "input_schema": WEIGH["function"]["parameters"]}


def decode(wire, body):
    return wire.decode(json.dumps(body).encode(), Context("any", {}, bool, lambda _: None))[0]


def chat_body():
    parts = [{"type": "text", "text": "see"}, {"type": "image_url", "image_url": {"url": URL}}]
    call = {"id": "c", "function": {"name": "weigh", "arguments": "{}"}}
    reply = assistant("Hm") | {"reasoning": "Why", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "c", "content": parts}
    return {"messages": [user(parts), reply, result, user("note")], "tools": [WEIGH]}


def messages_body(**marks):
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    parts = [{"type": "text", "text": "see"}, {"type": "image", "source": source}]
    call = {"type": "tool_use", "id": "c", "name": "weigh", "input": {}}
    reply = [{"type": "thinking", "thinking": "Why"}, {"type": "text", "text": "Hm"}, call]
    results = [
        {"type": "tool_result", "tool_use_id": "c", "content": parts},
        {"type": "text", "text": "note"} | marks,
    ]
    return {"messages": [user(parts), assistant(reply), user(results)], "tools": [TOOL]}


def responses_body():
    parts = [{"type": "input_text", "text": "see"}, {"type": "input_image", "image_url": URL}]
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Why"}]}
    call = {"type": "function_call", "call_id": "c", "name": "weigh", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": parts}
    items = [user(parts), thought, assistant("Hm"), call, result, user("note")]
    return {"input": items, "tools": [{"type": "function"} | WEIGH["function"]]}


def test_one_conversation_reads_alike_in_all_three_and_is_decoded_once():
    bodies = {ChatCompletions(): chat_body(), Messages(): messages_body(), Responses(): responses_body()}
    requests = [decode(wire, body) for wire, body in bodies.items()]
    assert requests[0] == requests[1] == requests[2]
    assert [message.images for message in requests[0].messages[::2]] == [(Image(URL, at=3),)] * 2
    bodies[Messages()] = messages_body(cache_control={"type": "ephemeral"})
    for (wire, body), held in zip(bodies.items(), [*requests, requests[1]], strict=True):
        again = decode(wire, body)
        assert list(map(id, [again.inputs, *again.messages])) == list(map(id, [held.inputs, *held.messages]))


def test_replies_in_a_row_stay_apart_in_responses():
    items = [user("go"), assistant("a"), {"type": "reasoning", "summary": []}, assistant("b"), assistant("c")]
    assert [m.content for m in decode(Responses(), {"input": items}).messages] == ["go", "a", "b", "c"]
    # A model may think again after it has spoken.
    named = [item | {"id": f"x_reply_{at}"} for at, item in enumerate(items)]
    assert [m.content for m in decode(Responses(), {"input": named}).messages] == ["go", "abc"]


def test_one_row_goes_on_through_all_three(rig):
    rig.say(think("Hm.", "a"), "b", "c")
    rig.chat([user("1")])
    history = [user("1"), assistant("a"), user("2")]
    rig.post({"messages": history}, path="/v1/messages").raise_for_status()
    rig.post({"input": [*history, assistant("b"), user("3")]}, path="/v1/responses").raise_for_status()
    assert [len(row["turns"]) for row in rig.finish()] == [3]


def test_images_reach_the_engine_from_messages_and_from_a_previous_response(make_rig, tiny_qwen):
    rig = make_rig(None, tiny_qwen)
    rig.engine.expand = vision.expand_as_qwen(rig.tokenizer)
    rig.say("a", call_text(), "b")
    first, second = vision.url_of(vision.noise(1)), vision.url_of(vision.noise(2, 96))
    body = {"messages": [user([{"type": "image", "source": {"type": "url", "url": first}}])], "tools": [TOOL]}
    count = rig.post(body, path="/v1/messages/count_tokens").json()["input_tokens"]
    assert rig.post(body, path="/v1/messages").json()["usage"]["input_tokens"] == count

    tools = [{"type": "function"} | WEIGH["function"]]
    history = [user([{"type": "input_image", "image_url": first}]), assistant("a"), user("more")]
    called = rig.post({"input": history, "tools": tools}, path="/v1/responses").json()
    result = {"type": "function_call_output", "call_id": called["output"][0]["call_id"]}
    result["output"] = [{"type": "input_image", "image_url": second}]
    rig.post({"input": [result], "tools": tools, "previous_response_id": called["id"]}, path="/v1/responses")
    [row] = rig.finish()
    assert (len(row["turns"]), rig.text(row["token_ids"]).count(vision.PAD)) == (3, 4 + 6)


def test_a_silent_stream_is_kept_alive_but_an_overflow_keeps_its_status(make_rig, monkeypatch):
    monkeypatch.setattr(relay, "KEEP_ALIVE_SECONDS", 0.005)
    rig = make_rig(engine={"window": 100})
    for path, field, sign, end in [
        ("/v1/chat/completions", "messages", ": keep-alive", "data: [DONE]"),
        ("/v1/messages", "messages", "event: ping", "event: message_stop"),
        ("/v1/responses", "input", "event: response.in_progress", "event: response.completed"),
    ]:
        assert rig.post({field: [user("a " * 100)], "stream": True}, path=path).status_code == 400
        say = rig.say(Say("late", hold_after=0))
        with rig.http.stream("POST", path, json={field: [user("go")], "stream": True}) as response:
            lines = response.iter_lines()
            assert all(sign in lines for _ in range(3))
            say.release.set()
            assert end in list(lines)


def codex(**turn):
    return {"x-codex-turn-metadata": json.dumps(turn)}


@pytest.mark.parametrize(
    ("headers", "fields", "label"),
    [
        (CLAUDE, {}, None),
        ({}, {"sampling": Sampling(max_tokens=1)}, None),
        (CLAUDE, {"sampling": Sampling(max_tokens=1)}, "side"),
        (CLAUDE, {"sampling": Sampling(json_schema='{"required":["title"]}')}, "side"),
        (
            CLAUDE,
            {
                "sampling": Sampling(json_schema='{"title":"A"}'),
                "inputs": TemplateInputs(json.dumps([WEIGH])),
            },
            None,
        ),
        (CLAUDE | {"x-claude-code-agent-id": "a"}, {}, "subagent"),
        (CLAUDE | {"x-claude-code-request-class": "compaction"}, {}, "compaction"),
        (CLAUDE | {"x-claude-code-request-class": "main"}, {"sampling": Sampling(max_tokens=1)}, None),
        (codex(request_kind="turn", thread_source="user"), {}, None),
        (codex(request_kind="turn", thread_source="thread_title"), {}, "side"),
        (codex(request_kind="turn", thread_source="subagent"), {}, "subagent"),
        (codex(request_kind="compaction", thread_source="user"), {}, "compaction"),
        ({"x-codex-turn-metadata": "{"}, {}, None),
    ],
)
def test_known_clients_calls_are_labelled(headers, fields, label):
    assert label_of(headers, ChatRequest([Message("user", "go")], **fields)) == label


def test_a_probe_beside_the_task_need_not_share_its_reward_or_status(rig):
    def send(text, headers=CLAUDE, **fields):
        return rig.post({"messages": [user(text)]} | fields, path="/v1/messages", headers=headers)

    task = rig.say(Say("Twelve crates", hold_after=1))
    rig.say("Yes, plenty", "Yes, plenty")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(send, "count the crates")
        wait_until(lambda: rig.ledger and rig.ledger[0].ids)
        send("quota", max_tokens=1)
        task.release.set()
        running.result()
    send("quota", CLAUDE | {"X-Rolltap-Label": "mine"}, max_tokens=1)
    rows = rig.finish(reward=1, rewards={"side": 0})
    assert [(row["label"], row["reward"]) for row in rows] == [("main", 1), ("side", 0), ("mine", 1)]
    assert rows[0]["status"] == "completed"


def test_only_claude_codes_calls_are_known_by_their_ids(rig):
    def send(key, headers, messages):
        return rig.post({"messages": messages, "tools": [TOOL]}, key, "/v1/messages", headers=headers).json()

    for key, headers, rows in [("s1", CLAUDE, 1), ("s2", {}, 2)]:
        rig.say(call_text(item="pear "), "ok")
        call = send(key, headers, [user("go")])["content"][0] | {"input": {"item": "pear", "exact": False}}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": "180 g"}
        send(key, headers, [user("go"), assistant([call]), user([result])])
        assert len(rig.finish(key)) == rows


def test_smolagents_retellings_continue_the_row(rig):
    def noted(text, name, arguments):
        call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}
        return assistant(f"{text}\nCalling tools:\n{[call]}")

    code = "<code>\nprint(1)\n</code>"
    cases = [
        (code, noted(code, "python_interpreter", "print(1)"), 1),
        (code, assistant(code), 1),
        (call_text(item="pear"), noted("", "weigh", {"item": "pear"}), 1),
        (call_text(item="pear"), noted("", "weigh", {"item": "plum"}), 2),
        ("a", assistant("a\nCalling tools:\n[not Python"), 2),
    ]
    for index, (sampled, echo, rows) in enumerate(cases):
        rig.say(sampled, "ok")
        for messages in ([user("go")], [user("go"), echo, user("Observation: 1")]):
            rig.chat(messages, f"s{index}", stop=["</code>"], tools=[WEIGH])
        assert len(rig.finish(f"s{index}")) == rows

    rig.say(code, "ok")
    bodies = [
        {"messages": m, "stop": "</code>"} for m in ([user("go")], [user("go"), cases[0][1], user("1")])
    ]
    assert len({rig.post(body, "EMPTY").headers["X-Rolltap-Session"] for body in bodies}) == 1
