"""Session trees, retries, keys and the session routes."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import httpx
import openai
import pyarrow as pa
import pytest

from rolltap.server.calls import Call
from tests.support import rig as rigs
from tests.support.rig import WEIGH, assistant, call_text, result, system, think, tool, user, wait_until
from tests.support.scripted import Say, judge

quick_ticks = rigs.quick_ticks
GO = {"messages": [user("go")]}
RETRY = {"x-stainless-retry-count": "1"}


def content(response):
    return response.raise_for_status().json()["choices"][0]["message"]["content"]


def give_up(rig, body=GO):
    """Send a request, and hang up while the engine holds it."""
    with closing(HTTPConnection(rig.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/sessions/s1/v1/chat/completions", json.dumps(body))
        wait_until(lambda: rig.ledger)
        [call] = rig.gateway._server.backend.registry.get("s1").calls
    wait_until(lambda: not call.listeners)


def skip_ahead(rig, seconds):
    """Move on the clock by which the gateway's sessions are idle."""
    # A call restarts its session's clock just after its reply goes out. A round trip waits for that.
    rig.http.get("/healthz")
    registry = rig.gateway._server.backend.registry
    clock = registry._clock
    registry._clock = lambda: clock() + seconds


@pytest.mark.parametrize(
    ("first", "second"), [({}, RETRY), ({"Idempotency-Key": "k"}, {"Idempotency-Key": "k"})]
)
def test_a_retry_replays_its_call(rig, first, second):
    rig.say(call_text(item="pear"))
    body = GO | {"tools": [WEIGH], "logprobs": True}
    replies = [rig.post(body, headers=headers).json()["choices"] for headers in (first, second)]
    assert replies[0] == replies[1]
    assert len(rig.finish()) == len(rig.ledger) == 1


def test_the_sdks_own_retry_joins_a_running_call(make_rig, monkeypatch, stream):
    rig = make_rig(disconnect_grace=600)
    say = rig.say(Say("slow reply", hold_after=0))
    listen, joined = Call.listen, []

    def release_once_joined(call):
        if call in joined:
            say.release.set()
        joined.append(call)
        return listen(call)

    monkeypatch.setattr(Call, "listen", release_once_joined)
    client = rig.client(max_retries=8, timeout=0.3)
    reply = client.chat.completions.with_raw_response.create(model="m", stream=stream, **GO)
    assert reply.retries_taken > 0
    assert b"[DONE]" in reply.http_response.read() or not stream
    [row] = rig.finish()
    assert rig.trained_text(row) == "slow reply<|im_end|>"


def test_a_plain_repeat_is_a_resample_and_a_continued_call_is_not_replayed(rig):
    rig.say("heads", "tails", "ok", "edge")
    assert [content(rig.post(GO)), content(rig.post(GO)), content(rig.post(GO, headers=RETRY))] == [
        "heads",
        "tails",
        "tails",
    ]
    rig.chat([user("go"), assistant("tails"), user("why?")])
    assert content(rig.post(GO, headers=RETRY)) == "edge"
    assert [row["fork"] for row in rig.finish()] == [None, "resample", "resample"]


def test_the_retry_of_a_failed_resample_does_not_get_the_older_reply(rig):
    rig.say("heads", Say("lost", tamper=dict.clear), "tails")
    assert content(rig.post(GO)) == "heads"
    assert rig.post(GO).status_code == 502
    assert content(rig.post(GO, headers=RETRY)) == "tails"
    assert {row["status"] for row in rig.finish(untrained={1})} == {"completed"}


def test_a_reply_that_never_arrived_is_kept_but_not_trained(make_rig):
    rig = make_rig(disconnect_grace=30)
    say = rig.say(Say("unheard", hold_after=0))
    give_up(rig)
    say.release.set()
    wait_until(lambda: rig.summary()["turns"])
    rig.say("heard")
    assert content(rig.post(GO)) == "heard"

    heard, unheard = rig.finish(untrained={0})
    assert (heard["turns"][0]["finish_reason"], unheard["turns"][0]["finish_reason"]) == ("stop", "abandoned")
    assert unheard["token_ids"] == rig.ledger[0].prompt + rig.ledger[0].ids


def test_a_reply_that_arrives_by_a_late_retry_is_trained(make_rig):
    rig = make_rig(disconnect_grace=30)
    say = rig.say(Say("late", hold_after=0))
    give_up(rig)
    say.release.set()
    wait_until(lambda: rig.summary()["turns"])
    assert content(rig.post(GO, headers=RETRY)) == "late"
    assert len(rig.finish()) == 1


def test_a_disconnect_aborts_the_generation(make_rig, stream):
    rig = make_rig(disconnect_grace=0.05)
    rig.open()
    rig.say(Say("never finished at all", hold_after=2))
    give_up(rig, GO | {"stream": stream})
    wait_until(lambda: rig.ledger[0].finish)
    assert rig.ledger[0].finish["type"] == "abort"
    [row] = rig.finish(untrained={0}, reward=0)
    assert (row["rows"], row["token_ids"], row["reward"], row["status"]) == (0, [], 0, "completed")


def test_sub_agents_run_at_once_and_share_their_ancestor(rig):
    rig.say("plan")
    history = [user("stocktake"), rig.chat([user("stocktake")])]
    says = [rig.say(Say(text, hold_after=0)) for text in ("12", "30", "9")]
    labels = {"count the crates": "main", "count the barrels": "main", "name this chat": "title"}
    with ThreadPoolExecutor() as pool:
        for ask, label in labels.items():
            pool.submit(rig.chat, [*history, user(ask)], extra_headers={"X-Rolltap-Label": label})
        wait_until(lambda: len(rig.ledger) == 4)
        for say in says:
            say.release.set()

    rows = rig.finish(reward=1, rewards={"title": 0.25})
    assert [(row["label"], row["reward"]) for row in rows] == [("main", 1), ("main", 1), ("title", 0.25)]
    assert ["plan" in rig.trained_text(row) for row in rows] == [True, False, False]


def test_a_side_call_after_the_last_turn_does_not_take_over_its_row(rig):
    rig.say("answer", "A title")
    history = [user("go"), rig.chat([user("go")])]
    rig.chat([*history, user("name this chat")], extra_headers={"X-Rolltap-Label": "title"})
    rows = [(row["label"], row["fork"], rig.trained_text(row)) for row in rig.finish()]
    assert rows == [("main", None, "answer<|im_end|>"), ("title", "label_changed", "A title<|im_end|>")]


def test_compaction_and_other_changes_start_rows_that_say_why(rig):
    rig.say(*"abcdefg")
    messages = [user("1")]
    for question in "23":
        messages += [rig.chat(messages, tools=[WEIGH]), user(question)]
    rig.chat([user("summary: 1, 2")], tools=[WEIGH])
    rig.chat(messages, tools=[WEIGH, tool("count")])
    rig.chat(messages, tools=[WEIGH], extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    rig.chat([*messages[:2], user("another 2")], tools=[WEIGH])
    rig.chat([*messages[:3], assistant("not b"), user("3")], tools=[WEIGH])

    rows = rig.finish(reward=1)
    assert [row["fork"] for row in rows] == [
        None,
        "new_conversation",
        "tools_changed",
        "template_arguments_changed",
        "edited_history",
        "edited_reply",
    ]
    assert [(row["row"], row["rows"], row["reward"]) for row in rows] == [(i, 6, 1) for i in range(6)]


def test_siblings_that_read_alike_are_told_apart(rig):
    rig.say(*(think(f"thought {name}", call_text(item="pear")) for name in "ABCD"), *"1234")
    a, b, _, _ = (rig.chat([user("go")], tools=[WEIGH]) for _ in range(4))

    def continue_from(echo):
        rig.chat([user("go"), echo, result(echo["tool_calls"][0], "4")], tools=[WEIGH])
        return rig.prompt().partition("thought ")[2][0]

    renamed = [b["tool_calls"][0] | {"id": "mine"}]
    assert continue_from({"role": "assistant", "tool_calls": a["tool_calls"]}) == "A"
    assert continue_from(b | {"tool_calls": renamed}) == "B"
    assert continue_from({"role": "assistant", "tool_calls": renamed}) == "D"
    assert continue_from({"role": "assistant", "tool_calls": renamed}) == "C"
    assert len(rig.finish()) == 4


def test_finishing_cancels_running_calls_and_refuses_stragglers(rig, stream):
    rig.say("first", Say("too late to count", hold_after=2))
    history = [user("go"), rig.chat([user("go")]), user("more")]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(rig.chat, history, stream=stream)
        wait_until(lambda: len(rig.ledger) == 2 and rig.ledger[1].ids)
        rows = rig.finish(untrained={1}, reward=1)
        with pytest.raises(openai.APIError, match="has finished"):
            running.result()
    wait_until(lambda: rig.ledger[1].finish)

    for _ in range(2):
        response = rig.post(GO)
        assert (response.status_code, response.json()["error"]["code"]) == (410, "session_finished")
        assert rig.finish(untrained={1}, reward=1) == rows
        assert rig.http.post("/sessions/s1/finish", json={"reward": 0}).status_code == 409
        assert rig.http.post("/sessions", json={"session_id": "s1"}).status_code == 409
        rig.stop()
        rig.start()


def test_the_session_decides_sampling_and_the_row_records_it(rig):
    rig.open(
        sampling_defaults={"top_k": 20, "max_tokens": 9}, sampling_overrides={"temperature": 1, "top_p": 1}
    )
    rig.say("a", "b")
    rig.chat([user("go")], temperature=0.3, top_p=0.8, max_tokens=5)
    rig.chat([user("go")], "greedy-1", temperature=0)

    effective = {"temperature": 1, "top_p": 1, "top_k": 20}
    assert rig.ledger[0].params.items() >= (effective | {"max_new_tokens": 5}).items()
    [turn] = rig.finish()[0]["turns"]
    assert (json.loads(turn["sampling"]), turn["logprob_mode"]) == (
        effective | {"max_tokens": 5},
        "temperature",
    )
    assert rig.finish("greedy-1")[0]["turns"][0]["logprob_mode"] == "raw"


@pytest.mark.parametrize(("budget", "sampled"), [({"turn_budget": 2}, 8), ({"token_budget": 6}, 6)])
def test_budgets_hold_for_concurrent_calls(rig, budget, sampled):
    rig.open(**budget)
    rig.say(*[rig.tokenizer.encode("one two three")] * 5)
    with ThreadPoolExecutor() as pool:
        responses = list(pool.map(lambda _: rig.post(GO), range(5)))
    assert sorted(response.status_code for response in responses) == [200, 200, 400, 400, 400]
    assert rig.summary()["sampled_tokens"] == sampled
    assert rig.post(GO).json()["error"]["code"] == "budget_exceeded"
    assert {(row["status"], row["cause"]) for row in rig.finish()} == {("truncated", "budget_exceeded")}


@pytest.mark.parametrize("key", ["EMPTY", "dummy", "not-needed", "sk-proj-SECRET123"])
@pytest.mark.usefixtures("quick_ticks")
def test_a_placeholder_key_gives_each_conversation_a_session(make_rig, key):
    rig = make_rig(conversation_timeout=600, history="append")
    histories = [[system("Be brief."), user(question)] for question in ("same", "same", "other")]
    names = [set() for _ in histories]
    for turn in range(3):
        for index, history in enumerate(histories):
            rig.say(think(f"hidden {index}", f"reply {index}" if turn else call_text(item="pear")))
            response = rig.post({"messages": history, "tools": [WEIGH]}, key)
            names[index].add(response.headers["x-rolltap-session"])
            reply = response.json()["choices"][0]["message"]
            history += [reply, user("more") if turn else result(reply["tool_calls"][0], "4")]

    skip_ahead(rig, 600)
    wait_until(lambda: len(rig.shard_rows()) == 3)
    rows = rig.shard_rows()
    judge(rows, rig.ledger)
    assert sorted([row["session_id"]] for row in rows) == sorted(map(list, names))
    assert {(len(row["turns"]), row["status"], row["reward"]) for row in rows} == {(3, "completed", None)}
    assert not any(key.encode() in path.read_bytes() for path in rig.store.rglob("*") if path.is_file())


def test_conversations_with_no_key_survive_edits_and_are_published_on_stop(rig):
    rig.say("same", "same", "a", "b", "c")
    send = lambda *messages: rig.http.post("/v1/chat/completions", json={"messages": messages})  # noqa: E731
    first = [send(system("9:00"), user("go")) for _ in range(2)]
    second = [send(system("9:00"), user("go"), assistant("same"), user("more")) for _ in range(2)]
    edited = send(system("9:01"), user("go"), assistant("same"), user("more"), assistant("a"), user("end"))
    names = [
        [response.headers["x-rolltap-session"] for response in group] for group in (first, second, [edited])
    ]
    assert names[1] == names[0][::-1]
    assert names[2] == names[1][:1]
    rig.stop()
    rig.start()
    judge(rig.shard_rows(), rig.ledger)


@pytest.mark.usefixtures("quick_ticks")
def test_an_idle_session_expires_but_a_busy_one_does_not(make_rig):
    rig = make_rig(idle_timeout=600)
    rig.say("idle")
    rig.chat([user("go")], "idle-1")
    say = rig.say(Say("busy", hold_after=0))
    with ThreadPoolExecutor() as pool:
        pool.submit(rig.chat, [user("go")])
        wait_until(lambda: len(rig.ledger) == 2)
        skip_ahead(rig, 600)
        wait_until(lambda: rig.summary("idle-1")["status"] == "expired")
        assert rig.summary()["status"] == "open"
        say.release.set()
    assert rig.finish()[0]["status"] == "completed"
    assert rig.http.post("/sessions/idle-1/finish").status_code == 409


def test_the_session_routes(rig):
    spec = {"group_id": "g", "run_id": "r", "task_id": "t", "attempt": 2, "split": "test", "step": 7}
    handle = rig.open(None, metadata={"a": 1, "big": 2**70}, **spec)
    name = handle["session_id"]
    rig.say("hello")
    rig.client("other-session", base_url=handle["base_url"]).chat.completions.create(model="m", **GO)

    def rows():
        return pa.ipc.open_stream(rig.http.get(f"/sessions/{name}/rows").content).read_all().to_pylist()

    assert [(row["status"], row["finished_at"]) for row in rows()] == [("open", None)]
    [row] = rig.finish(name, reward=0.5, status="failed", cause="gave up", metadata={"b": 2})
    assert rows() == [row]
    assert row.items() >= (spec | {"reward": 0.5, "status": "failed", "cause": "gave up"}).items()
    assert json.loads(row["metadata"]) == {"a": 1, "big": 2**70, "b": 2}
    assert rig.summary(name).items() >= {"status": "failed", "turns": 1, "rows": 1, "reward": 0.5}.items()
    assert rig.http.delete(f"/sessions/{name}").status_code == 409


def test_a_discarded_session_leaves_nothing_and_stays_closed(rig):
    rig.say("hello", "kept")
    rig.chat([user("go")])
    rig.chat([user("go")], "s2")
    assert rig.http.delete("/sessions/s1").status_code == 200
    rig.stop()
    rig.start()
    assert rig.post(GO).status_code == 410
    assert rig.http.post("/sessions/s1/finish").status_code == 409
    assert rig.finish("s2") == rig.shard_rows()


def test_bad_session_requests_are_refused(rig):
    rig.open()
    for path, body, status in [
        ("/sessions", '{"session_id": "../x"}', 400),
        ("/sessions", '{"sesion_id": "typo"}', 400),
        ("/sessions", '{"sampling_overrides": {"temprature": 1}}', 400),
        ("/sessions", '{"session_id": "s1", "step": 1}', 409),
        ("/sessions/s1/finish", '{"reward": NaN}', 400),
        ("/sessions/s1/finish", '{"reward": "1"}', 400),
        ("/sessions/s1/finish", '{"reward": true}', 400),
        ("/sessions/s1/finish", '{"status": "expired"}', 400),
        ("/sessions/absent/finish", "{}", 404),
        ("/chat/completions", "{}", 404),
    ]:
        response = rig.http.post(path, content=body)
        assert (response.status_code, bool(response.json()["error"]["message"])) == (status, True), body
    assert rig.summary()["status"] == "open"


def test_with_an_admin_key_agents_need_a_minted_key(make_rig):
    rig = make_rig(admin_key="admin-secret")
    key = rig.open()["api_key"]
    rig.open("s2")
    for wrong in ("s1", "EMPTY", "admin-secret", key.replace("s1", "s2", 1)):
        assert rig.post(GO, wrong).status_code == 401
    assert rig.http.post("/sessions/s1/finish", headers={"Authorization": f"Bearer {key}"}).status_code == 401
    assert httpx.get(f"{rig.url}/healthz").status_code == 200
    rig.stop()
    rig.start()
    rig.say("in")
    assert content(rig.post(GO, key)) == "in"
    assert len(rig.finish()) == 1


def test_a_retry_cannot_join_a_call_that_has_just_been_given_up(make_rig, monkeypatch):
    """The cancelled call's task is kept from ending, so the retry falls in the window."""
    rig = make_rig(disconnect_grace=0)
    rig.say(Say("never", hold_after=0), "afresh")
    dispatcher, ended = rig.gateway._server.backend, threading.Event()
    take = dispatcher._turns.run

    async def slow_to_end(*arguments):
        try:
            await take(*arguments)
        except asyncio.CancelledError:
            await asyncio.to_thread(ended.wait, 60)
            raise

    monkeypatch.setattr(dispatcher._turns, "run", slow_to_end)
    give_up(rig)
    wait_until(lambda: [call.state for call in dispatcher._calls()] == ["abandoned"])
    assert content(rig.post(GO, headers=RETRY)) == "afresh"
    ended.set()


@pytest.mark.parametrize("key", ["r8_task1", "hf_rollout_7", "fw_1"])
def test_a_name_that_only_begins_like_a_secret_is_a_name(rig, key):
    rig.say("ok")
    rig.post(GO, key)
    assert len(rig.finish(key)) == 1


@pytest.mark.parametrize("key", ["r8_" + "Zx9" * 12, "hf_xxx", "gsk_your_key_here", "sk-1234"])
def test_secrets_and_placeholders_name_nothing(rig, key):
    rig.say("ok")
    assert rig.post(GO, key).headers["X-Rolltap-Session"] != key


def test_an_app_with_a_fixed_key_is_told_of_the_flag_that_keeps_it_working(rig):
    key = "my-company-123"
    rig.say(*["ok"] * 4)
    rig.post(GO, key)
    rig.finish(key)
    assert "--ignore-keys" in rig.post(GO, key).text
    rig.stop()
    rig.settings["ignore_keys"] = True
    rig.start()
    sessions = {
        rig.post({"messages": [user(who)]}, key).headers["X-Rolltap-Session"] for who in ("one", "two")
    }
    assert len(sessions - {key}) == 2
    assert rig.post(GO, key, "/sessions/named/v1/chat/completions").headers["X-Rolltap-Session"] == "named"


def test_a_keyless_conversation_that_has_expired_does_not_join_a_strangers(rig):
    def converse(question):
        rig.say(call_text(item="pear"), "Done.")
        messages = [user(question)]
        messages.append(rig.chat(messages, "EMPTY", tools=[WEIGH]))
        messages.append(result(messages[1]["tool_calls"][0], "ok"))
        return [*messages, rig.chat(messages, "EMPTY", tools=[WEIGH])]

    mine = converse("Mine.")
    rig.http.post(f"/sessions/{rig.ledger[0].headers['X-SMG-Routing-Key']}/finish").raise_for_status()
    converse("A stranger's.")
    rig.say("More.")
    rig.chat([*mine, user("Go on.")], "EMPTY", tools=[WEIGH])
    assert len({entry.headers["X-SMG-Routing-Key"] for entry in rig.ledger}) == 3
