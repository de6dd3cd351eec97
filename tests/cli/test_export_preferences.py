"""Preference pairs and thumbs, from conversations that a real gateway recorded."""

import json
import shutil
from pathlib import Path

import pytest

from rolltap.errors import SetupError
from tests.support import conformance, models
from tests.support.commands import invoke
from tests.support.processes import ROOT
from tests.support.provider import provider
from tests.support.ratings import rate, regenerated
from tests.support.rig import WEIGH, assistant, call_text, result, think, user
from tests.support.vision import expand_as_qwen, noise, parts

pytestmark = pytest.mark.real


def export(rig, kind, *flags):
    """The examples, and what the command printed."""
    rig.http.post("/flush").raise_for_status()
    path = rig.store / "out.jsonl"
    if rig.template and "--model" not in flags:
        flags = (*flags, "--chat-template", rig.template)
    printed = invoke("export", rig.store, path, "--overwrite", "--format", kind, *flags)
    return [json.loads(line) for line in path.read_text().splitlines()], printed


def said(completion):
    [reply] = completion
    assert reply["role"] == "assistant"
    return reply["content"] or reply["tool_calls"][0]["function"]["arguments"]["item"]


def pairs(rig, *flags):
    return [(said(pair["chosen"]), said(pair["rejected"])) for pair in export(rig, "pairs", *flags)[0]]


def thumbs(rig, *flags):
    return [(said(thumb["completion"]), thumb["label"]) for thumb in export(rig, "thumbs", *flags)[0]]


def answer(rig, reply, reward, group="g", split=None, status=None, question="Well?", **options):
    """Record a rollout of one turn, and return its session's ID."""
    key = f"s{len(rig.ledger)}"
    rig.open(key, group_id=group, split=split)
    rig.say(reply)
    rig.chat([user(question)], key, **options)
    rig.http.post(f"/sessions/{key}/finish", json={"reward": reward, "status": status}).raise_for_status()
    return key


def weigh(rig, item, weight, reply, group="g", **outcome):
    """Record a rollout that calls a tool and then answers."""
    key = f"s{len(rig.ledger)}"
    rig.open(key, group_id=group)
    rig.say(call_text(item=item), reply)
    call = rig.chat([user("How much?")], key, tools=[WEIGH])
    rig.chat([user("How much?"), call, result(call["tool_calls"][0], weight)], key, tools=[WEIGH])
    rig.finish(key, **outcome)


def test_a_groups_best_replies_meet_its_worst(rig):
    keys = [answer(rig, reply, reward) for reply, reward in zip("ABCDE", (4, 3, 2, 1, 0), strict=True)]
    examples, printed = export(rig, "pairs")
    assert examples[0] == {
        "prompt": [user("Well?")],
        "chosen": [assistant("A")],
        "rejected": [assistant("E")],
    }
    assert "Wrote 2 pairs" in printed and "1 left over" in printed
    assert pairs(rig) == [("A", "E"), ("B", "D")]
    assert pairs(rig, "--best", 1) == pairs(rig, "--min-reward", 3.5) == [("A", "E")]
    rate(rig, keys[4], 5)
    assert pairs(rig) == [("E", "D"), ("A", "C")]

    answer(rig, "E", 1, group="again")
    answer(rig, "D", 0, group="again", status="failed")
    assert pairs(rig) == [("E", "D"), ("A", "C")]
    assert pairs(rig, "--keep-duplicates") == [("E", "D"), ("A", "C"), ("E", "D")]


def test_what_cannot_be_compared_gives_no_pair(rig):
    answer(rig, "Tied.", 0)
    answer(rig, "Also tied.", 0)
    answer(rig, "Outage.", 1, status="excluded")
    answer(rig, "Unscored.", None)
    answer(rig, "This reply is cut off.", 1, max_tokens=2)
    answer(rig, "Another group.", 1, group="h")
    answer(rig, "No group.", 1, group=None)
    answer(rig, "No group either.", 0, group=None)
    answer(rig, "Another prompt.", 1, question="Well? ")
    answer(rig, "Other tools.", 1, tools=[WEIGH])
    answer(rig, "No thinking.", 1, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    for reward, label in enumerate(("judge", "judge", "user", "user")):
        answer(rig, f"Verdict {reward}.", reward, extra_headers={"X-Rolltap-Label": label})
    answer(rig, "Held out.", 1, split="validation")
    answer(rig, "Also held out.", 0, split="validation")
    with pytest.raises(SetupError, match=r"no pairs.* 1 unscored, 1 cut off.* 2 tied, 6 with no other reply"):
        export(rig, "pairs")
    assert not (rig.store / "out.jsonl").exists()
    assert pairs(rig, "--split", "validation") == [("Held out.", "Also held out.")]
    answer(rig, "Good.", 1)
    assert "Rows left out: 2 of another split, 4 of another label, 1 excluded" in export(rig, "pairs")[1]
    assert pairs(rig) == [("Good.", "Also tied.")]


def test_rollouts_are_paired_where_the_policy_parts_them(rig):
    weigh(rig, "pear", "3", "Three.", reward=1)
    weigh(rig, "pear", "3", "Four.", reward=0)
    weigh(rig, "plum", "5", "Five.", reward=0.25)
    # Here it is the tool that parts them.
    weigh(rig, "pear", "3", "Three.", group="h", reward=1)
    weigh(rig, "pear", "no scales", "Sorry.", group="h", reward=0)
    assert pairs(rig) == [("pear", "plum"), ("Three.", "Four.")]
    first, second = export(rig, "pairs")[0]
    assert (first["prompt"], json.loads(first["tools"])) == ([user("How much?")], [WEIGH])
    assert [message["role"] for message in second["prompt"]] == ["user", "assistant", "tool"]

    # The mean return of the first call is 0.5, which this one beats. An earlier turn's reward is no part of
    # a later turn's return.
    weigh(rig, "fig", "1", "One.", reward=0.75)
    weigh(rig, "nut", "2", "Worse.", group="i", reward=0, turn_rewards=[9, 0])
    weigh(rig, "nut", "2", "Better.", group="i", reward=0, turn_rewards=[0, 1])
    assert pairs(rig) == [("fig", "plum"), ("Three.", "Four."), ("Better.", "Worse.")]


def test_a_failure_is_not_preferred_to_a_wrong_answer_that_follows_partial_credit(rig):
    weigh(rig, "pear", "3", "Four.", reward=-0.5, turn_rewards=[1, 0])
    weigh(rig, "pear", "3", "Crash.", reward=0, status="failed")
    with pytest.raises(SetupError, match="2 tied"):
        export(rig, "pairs")


def test_turns_that_the_template_puts_in_rows_of_their_own_are_still_one_rollout(make_rig):
    rig = make_rig(history="template")
    for key, last, reward in (("s1", "Madrid.", 1), ("s2", "Lisbon.", 0)):
        rig.open(key, group_id="g")
        rig.say(think("Greet.", "Hello."), think("Recall.", last))
        rig.chat([user("Hi."), rig.chat([user("Hi.")], key), user("Spain's capital?")], key)
        assert len(rig.finish(key, reward=reward)) == 2
    [pair], _ = export(rig, "pairs")
    assert [message["content"] for message in pair["prompt"]] == ["Hi.", "Hello.", "Spain's capital?"]
    assert pair["chosen"] == [assistant("Madrid.") | {"reasoning_content": "Recall."}]


def test_an_evaluation_of_a_providers_model_gives_pairs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tasks.jsonl").write_text('{"question": "6 x 7?", "answer": "42"}')
    replies = ["41", "42"]
    with provider(lambda body: replies.pop()) as server:
        invoke(
            "eval",
            "tasks.jsonl",
            "--model",
            "m",
            "--base-url",
            server.url,
            "--attempts",
            2,
            "--split",
            "train",
        )
    command = ["export", "rolltap-store", "pairs.jsonl", "--format", "pairs"]
    with pytest.raises(SetupError, match="Name the model to train with --model"):
        invoke(*command)
    invoke(*command, "--model", models.SMOLLM3)
    pair = json.loads(Path("pairs.jsonl").read_text())
    assert (said(pair["chosen"]), said(pair["rejected"])) == ("42", "41")


def test_rows_that_do_not_say_which_messages_were_sampled_are_left_out(tmp_path):
    store = shutil.copytree(ROOT / "tests/stores/v1/store", tmp_path / "store")
    with pytest.raises(SetupError, match="recorded without the places of their replies"):
        invoke("export", store, tmp_path / "pairs.jsonl", "--format", "pairs")


def test_a_simulated_users_turn_is_only_ever_a_prompt(rig):
    for key, line, reward in (("s1", "I want a refund.", 1), ("s2", "I want a cake.", 0)):
        rig.open(key, group_id="g")
        rig.say(line, "Gladly.")
        messages = [user("Play a customer.")]
        messages += [rig.chat(messages, key, extra_headers={"X-Rolltap-Label": "user"}), user("Answer.")]
        rig.chat(messages, key, extra_headers={"X-Rolltap-Label": "main"})
        rig.finish(key, reward=reward)
    with pytest.raises(SetupError, match="left out: 2 with no other reply"):
        export(rig, "pairs")


def test_a_rating_is_its_own_replys_alone(rig):
    hello, lisbon, madrid = regenerated(rig)
    rig.finish()
    rate(rig, madrid, 1)
    with pytest.raises(SetupError, match="2 unscored"):
        export(rig, "pairs")
    examples, printed = export(rig, "thumbs")
    prompt = [user("Hi, I am s1."), assistant("Hello."), user("What is Spain's capital?")]
    assert examples == [{"prompt": prompt, "completion": [assistant("Madrid.")], "label": True}]
    assert "2 unrated" in printed and "No thumb is down" in printed

    rate(rig, lisbon, 0)
    rate(rig, hello, 3)
    assert pairs(rig) == [("Madrid.", "Lisbon.")]
    rate(rig, "s1", 10)
    with pytest.raises(SetupError, match=r"the lowest is 0, and the highest 3\. .* --min-reward"):
        thumbs(rig)
    rate(rig, lisbon, -2)
    assert thumbs(rig) == [("Hello.", True), ("Lisbon.", False), ("Madrid.", True)]
    rate(rig, lisbon, 0)
    assert thumbs(rig, "--min-reward", 3) == [("Hello.", True), ("Lisbon.", False), ("Madrid.", False)]
    rate(rig, hello, None)
    assert thumbs(rig) == [("Lisbon.", False), ("Madrid.", True)]


def test_first_replies_pair_across_an_apps_sessions_until_their_user_is_forgotten(rig):
    for name, reply, rating in (("ann", "Lisbon.", -1), ("bob", "Madrid.", 1), ("cy", "Madrid.", 1)):
        rig.say(reply)
        reply_id = rig.post({"messages": [user("Spain's capital?")], "user": name}, "EMPTY").json()["id"]
        rate(rig, reply_id, rating)
    rig.stop()
    rig.start()
    assert pairs(rig) == [("Madrid.", "Lisbon.")]
    assert sorted(thumbs(rig)) == [("Lisbon.", False), ("Madrid.", True), ("Madrid.", True)]
    assert len(thumbs(rig, "--distinct")) == 2
    rig.http.post("/forget", json={"user": "ann"}).raise_for_status()
    assert thumbs(rig) == [("Madrid.", True)] * 2
    with pytest.raises(SetupError, match="no pairs"):
        export(rig, "pairs")


def test_a_reply_that_the_template_would_split_is_left_out(rig, tmp_path):
    answer(rig, f"{call_text(item='pear')}\n{call_text(item='plum')}", 1, tools=[WEIGH])
    answer(rig, "No idea.", 0, tools=[WEIGH])
    assert pairs(rig) == [("pear", "No idea.")]
    folder = conformance.save_model(conformance.source_of("llama3_1"), tmp_path / "model")
    with pytest.raises(SetupError, match="2 with parallel calls"):
        export(rig, "pairs", "--model", folder)


def test_a_pair_shares_its_image(make_rig, tiny_qwen):
    rig = make_rig(None, tiny_qwen)
    rig.engine.expand = expand_as_qwen(rig.tokenizer)
    for seed, reply, reward in ((0, "A cat.", 1), (0, "A dog.", 0.5), (1, "A cow.", 0)):
        answer(rig, reply, reward, question=parts(noise(seed), "What?"))
    assert pairs(rig) == [("A cat.", "A dog.")]
    [pair], _ = export(rig, "pairs", "--model", tiny_qwen)
    assert [image[:11] for image in pair["images"]] == ["data:image/"]
    assert pair["prompt"][0]["content"][0] == {"type": "image"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("out.parquet --format pairs", "End the name in .jsonl"),
        ("out.jsonl --format thumbs --best 1", "Leave out --best"),
        ("out.jsonl --format thumbs", "1 unrated.*use --format pairs"),
        ("out.jsonl --format pairs --split test", "there is train"),
    ],
)
def test_a_bad_request_says_what_to_do(rig, monkeypatch, arguments, message):
    answer(rig, "Yes.", 1)
    rig.http.post("/flush")
    monkeypatch.chdir(rig.store)
    with pytest.raises(SetupError, match=message):
        invoke("export", rig.store, *arguments.split())
    assert not list(rig.store.glob("*out.*"))
