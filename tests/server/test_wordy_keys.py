"""An app's fixed key that is made of words."""

import pytest

from tests.support.rig import assistant, user

KEY = "acme-prod"


def session_of(rig, who, *history, key=KEY, **options):
    rig.say(f"Hello, {who}.")
    body = {"messages": [user(f"I am {who}."), *history], "user": who}
    return rig.post(body, key, **options).raise_for_status().headers["X-Rolltap-Session"]


def second_turn(rig, who):
    return session_of(rig, who, assistant(f"Hello, {who}."), user("Go on."))


def forget(rig, who):
    return rig.http.post("/forget", json={"user": who}).raise_for_status().json()["sessions"]


@pytest.mark.real
def test_a_key_that_calls_itself_one_puts_no_two_users_in_one_session(rig):
    def sessions(key):
        rig.say("ok", "ok")
        replies = [rig.post({"messages": [user(f"{who} {key}")]}, key) for who in ("one", "two")]
        return {reply.headers["X-Rolltap-Session"] for reply in replies}

    for key in ("my-company-key", "my-company-key-123", "ACME_API_KEY", "acmeSecret", "shop-token-v2"):
        assert len(sessions(key) - {key}) == 2
    for key in ("my-api-key-prod", "SHOP_TOKEN_STAGING_2"):
        assert len(sessions(key) - {key}) == 2
    for name in ("rollout-1", "monkey-3", "token-count-3", "key-17-attempt-2"):
        assert sessions(name) == {name}
    rig.open("find-the-key-3")
    assert sessions("find-the-key-3") == {"find-the-key-3"}


@pytest.mark.real
def test_a_key_with_two_users_is_an_apps(rig):
    ada, bob = session_of(rig, "ada"), session_of(rig, "bob")
    assert ada == KEY != bob
    assert (second_turn(rig, "ada"), second_turn(rig, "bob")) == (ada, bob)
    assert session_of(rig, "ada") not in (ada, bob)
    assert forget(rig, "ada") == 2
    assert rig.summary(bob)["turns"] == 2

    rig.say("One.", "Two.")
    first = rig.post({"input": "Count.", "user": "cy"}, KEY, "/v1/responses").raise_for_status()
    body = {"input": "More.", "previous_response_id": first.json()["id"]}
    second = rig.post(body, KEY, "/v1/responses").raise_for_status()
    assert first.headers["X-Rolltap-Session"] == second.headers["X-Rolltap-Session"]

    rig.stop()
    rig.start()
    assert session_of(rig, "ada") != KEY
    assert forget(rig, "bob") == 1


@pytest.mark.real
def test_forgetting_a_keys_only_user_does_not_lock_the_next_one_out(rig):
    assert session_of(rig, "ada") == KEY
    assert forget(rig, "ada") == 1
    rig.stop()
    rig.start()
    assert session_of(rig, "bob") != KEY


@pytest.mark.real
def test_a_rollout_keeps_its_calls_whatever_users_they_name(rig):
    def sessions(**options):
        return {session_of(rig, who, **options) for who in ("ada", "bob")}

    rig.open("opened")
    assert sessions(key="opened") == {"opened"}
    assert sessions(path="/sessions/in-path/v1/chat/completions") == {"in-path"}
    assert sessions(key="coding", headers={"User-Agent": "claude-cli/2"}) == {"coding"}
    assert session_of(rig, "ada") == session_of(rig, "ada") == KEY
    rig.http.post(f"/sessions/{KEY}/finish", json={"reward": 1}).raise_for_status()
    assert rig.post({"messages": [user("Hi.")], "user": "bob"}, KEY).status_code == 410
