"""Expert routing: each position is recorded once, from the call that first read it."""

import base64
import json
from pathlib import Path

import msgspec
import numpy as np
import openai
import pytest

import rolltap
from rolltap.engines.sglang_replies import decode_output
from rolltap.errors import SetupError
from rolltap.server import turn
from rolltap.sessions.records import packed_experts
from rolltap.store import writer
from tests.support import models
from tests.support.rig import user
from tests.support.scripted import Say, routing


@pytest.fixture
def rig(make_rig):
    return make_rig(routed_experts=True)


def calls_that_routed(row):
    """Check the routing against the row's tokens, and return which call each position's came from."""
    experts = np.reshape(row["routed_experts"], (-1, 2, 2))
    assert experts[:, 0].tolist() == routing(row["token_ids"], 0)[:, 0].tolist()
    return experts[:, 1, 0].tolist()


def test_a_turns_last_token_is_routed_by_the_next_turn(rig, stream):
    rig.say("one two", "three")
    messages = [user("go")]
    rig.chat([*messages, rig.chat(messages, stream=stream), user("on")], stream=stream)
    rig.stop()
    rig.start()
    [row] = rig.finish()
    boundary = row["turns"][0]["end"] - 1
    assert calls_that_routed(row) == [0] * boundary + [1] * (len(row["token_ids"]) - 1 - boundary)
    assert [entry.request["routed_experts_start_len"] for entry in rig.ledger] == [0, boundary]


@pytest.mark.parametrize("reported", [True, False])
def test_a_resumed_reply_keeps_what_the_abort_reported(rig, stream, reported):
    def forget(output):
        if not reported and (output["meta_info"]["finish_reason"] or {}).get("type") == "abort":
            del output["meta_info"]["routed_experts"]

    rig.say(Say("one two three four five", abort_after=3, tamper=forget))
    rig.chat([user("go")], stream=stream)
    [row] = rig.finish()
    assert calls_that_routed(row).count(0) == (len(rig.ledger[0].prompt) + 2) * reported


def test_a_reply_that_ends_at_a_stop_string_is_routed(rig, stream):
    rig.say("one two three four")
    assert rig.chat([user("go")], stream=stream, stop=["three"])["content"] == "one two "
    assert set(calls_that_routed(rig.finish()[0])) == {0}


@pytest.mark.parametrize(
    ("routed", "message"), [(None, "enable-return-routed-experts"), ("AQAAAA==", "does not fit")]
)
def test_missing_or_misshapen_routing_is_an_error(rig, routed, message):
    rig.say(Say("one", tamper=lambda output: output["meta_info"].update(routed_experts=routed)))
    with pytest.raises(openai.InternalServerError, match=message):
        rig.chat([user("go")])


def test_turns_in_either_type_and_a_session_without_routing_share_a_shard(make_rig, monkeypatch):
    rig = make_rig()
    rig.say("plain", "one", "two", "three")
    rig.chat([user("go")], "unrouted")
    rig.stop()
    rig.settings["routed_experts"] = True
    rig.start()
    messages = [user("go")]
    with monkeypatch.context() as patch:
        # Earlier releases journaled every turn in this way.
        patch.setattr(turn, "packed_experts", lambda parts: {"experts": parts[0].astype("<i2").tobytes()})
        messages += [rig.chat(messages), user("on")]
    # The scripted routing names each token's place, so the last turn's passes 255.
    messages += [rig.chat(messages), user("and on " * 200)]
    rig.chat(messages)
    rig.stop()
    rig.start()
    for session_id in ("unrouted", "s1"):
        rig.http.post(f"/sessions/{session_id}/finish", json={}).raise_for_status()
    rig.http.post("/flush").raise_for_status()
    table = rolltap.read(rig.store).sort_by("session_id")
    routed, unrouted = table.to_pylist()
    assert str(table.schema.field("routed_experts").type) == "large_list<item: int16>"
    assert set(calls_that_routed(routed)) == {1, 2, 3}
    assert unrouted["routed_experts"] is None


def test_routing_counts_in_a_shards_size(rig, monkeypatch):
    # Both sessions' tokens fit into one shard, and their routing does not.
    monkeypatch.setattr(writer, "SHARD_TOKENS", 10_000)
    monkeypatch.setattr(writer, "_EXPERTS_PER_TOKEN", 0.001)
    rig.say("one", "two")
    for session_id in ("s1", "s2"):
        rig.chat([user("go")], session_id)
        rig.http.post(f"/sessions/{session_id}/finish", json={}).raise_for_status()
    rig.http.post("/flush").raise_for_status()
    assert len(list(Path(rig.store).rglob("*.arrow"))) == 2


@pytest.mark.parametrize(("expert", "kind"), [(255, "u1"), (256, "<i2"), (-1, "<i2")])
def test_routing_is_kept_in_the_narrowest_type(expert, kind):
    field = "narrow_experts" if kind == "u1" else "experts"
    parts = [np.array([[0, 7]], "<i4"), np.array([[1, expert]], "<i4")]
    assert packed_experts(parts) == {field: np.array([0, 7, 1, expert], kind).tobytes()}


@pytest.mark.parametrize(
    "write",
    [
        msgspec.json.encode,
        lambda output: json.dumps(output).encode(),
        lambda output: msgspec.json.encode(output).replace(b"/", b"\\/"),
        lambda output: msgspec.json.encode({"other": {"routed_experts": "AAAA"}} | output),
    ],
)
def test_routing_is_read_however_its_json_is_written(write):
    routed = np.array([3, -1, 255], "<i4").tobytes()
    meta = {"routed_experts": base64.b64encode(routed).decode(), "completion_tokens": 1}
    output = decode_output(write({"text": '"routed_experts":"AAAA"', "meta_info": meta}))
    assert (output.meta_info.routed_experts, output.meta_info.completion_tokens) == (routed, 1)


@pytest.mark.parametrize("rest", [b'AQ!AAA=="}}', b"AQAAAA=="])
def test_damaged_routing_is_refused(rest):
    with pytest.raises(msgspec.DecodeError):
        decode_output(b'{"meta_info":{"routed_experts":"' + rest)


def test_it_is_off_by_default_and_only_for_sglang(make_rig, tmp_path):
    rig = make_rig()
    rig.say("one")
    rig.chat([user("go")])
    assert rig.finish()[0]["routed_experts"] is None
    with pytest.raises(SetupError, match="only from SGLang"):
        rolltap.Gateway(models.SMOLLM2, store=tmp_path, routed_experts=True)
