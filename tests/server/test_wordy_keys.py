"""An app's fixed key that is made of words."""

import pytest

from tests.support.rig import user


@pytest.mark.real
def test_a_key_that_calls_itself_one_puts_no_two_users_in_one_session(rig):
    def sessions(key):
        rig.say("ok", "ok")
        replies = [rig.post({"messages": [user(f"{who} {key}")]}, key) for who in ("one", "two")]
        return {reply.headers["X-Rolltap-Session"] for reply in replies}

    for key in ("my-company-key", "my-company-key-123", "ACME_API_KEY", "acmeSecret", "shop-token-v2"):
        assert len(sessions(key) - {key}) == 2
    for name in ("rollout-1", "monkey-3", "token-count-3", "key-17-attempt-2"):
        assert sessions(name) == {name}
    rig.open("find-the-key-3")
    assert sessions("find-the-key-3") == {"find-the-key-3"}
