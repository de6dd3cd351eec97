"""What counts as a stall, on a clock that only the test moves."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from rolltap.engines.sampler import PauseClock
from rolltap.server import dispatcher, turn
from tests.support.rig import user, wait_until
from tests.support.scripted import Say

pytestmark = pytest.mark.real

PIECE = 8
BURST = 2


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(PauseClock, "now", lambda self: clock.now)
    monkeypatch.setattr(turn, "_UNWATCHED_TOKENS", PIECE)
    monkeypatch.setattr(turn, "_BURST_TOKENS", BURST)
    return clock


def wait_for_a_reply(rig, clock, name, seconds, tokens=PIECE, stream=True, meanwhile=lambda: None):
    """Keep a rollout's call silent for this long, and return what `meanwhile` then returns."""
    rig.open(name, task_id="t")
    held = rig.say(Say(list(range(1000, 1000 + tokens)), hold_after=0))
    asked = len(rig.ledger)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(
            rig.post, {"messages": [user("go")], "stream": stream, "max_tokens": tokens}, name
        )
        try:
            wait_until(lambda: len(rig.ledger) > asked)
            clock.now += seconds
            return meanwhile()
        finally:
            held.release.set()
            reply.result()


@pytest.mark.parametrize(
    ("tokens", "stream", "usual"), [(PIECE, True, 10), (BURST, True, 40), (1, True, 40), (PIECE, False, 40)]
)
def test_a_first_piece_counts_as_the_bursts_that_it_stands_for(rig, clock, tokens, stream, usual):
    wait_for_a_reply(rig, clock, "s1", 40, tokens, stream)
    assert rig.gateway._server.backend._turns.longest_wait == usual


@pytest.mark.parametrize(
    ("silence", "token_seconds", "status"),
    [
        # This is under two bursts' time.
        (15, None, "completed"),
        # This is less than the first piece took, so only the probe can tell.
        (30, None, "excluded"),
        (30, 5, "completed"),
        # No reply within `max_tokens` takes so long.
        (90, 5, "excluded"),
    ],
)
def test_a_long_first_piece_hides_no_stall_and_is_none(
    rig, clock, monkeypatch, silence, token_seconds, status
):
    async def time_one_token(sampler, silence):
        return token_seconds

    def finish():
        return rig.http.post("/sessions/s2/finish", json={"reward": 0}).json()

    monkeypatch.setattr(dispatcher, "time_one_token", time_one_token)
    wait_for_a_reply(rig, clock, "s1", 40)
    summary = wait_for_a_reply(rig, clock, "s2", silence, meanwhile=finish)
    cause = "engine_stalled" if status == "excluded" else None
    assert (summary["status"], summary["cause"]) == (status, cause)
