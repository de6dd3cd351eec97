"""Expert routing: each position is recorded once, from the call that first read it."""

import numpy as np
import openai
import pytest

import rolltap
from rolltap.errors import SetupError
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


def test_it_is_off_by_default_and_only_for_sglang(make_rig, tmp_path):
    rig = make_rig()
    rig.say("one")
    rig.chat([user("go")])
    assert rig.finish()[0]["routed_experts"] is None
    with pytest.raises(SetupError, match="only from SGLang"):
        rolltap.Gateway(models.SMOLLM2, store=tmp_path, routed_experts=True)
