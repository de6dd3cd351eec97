"""What counts as a stall, on a clock that only the test moves."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from rolltap.engines.sampler import PauseClock
from rolltap.server import dispatcher, stalls, turn
from rolltap.server.calls import Call
from rolltap.server.dispatcher import Dispatcher
from rolltap.sessions import lost_time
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
    # An answer to an abort is waited for, however slow this machine is.
    monkeypatch.setattr(stalls, "_INTERRUPT_SECONDS", 60)
    return clock


def give_up_after(rig, clock, monkeypatch, silence, token_seconds, **options):
    """Finish a rollout in the middle of a call, and return whether a stall has excluded it."""

    async def time_one_token(sampler, silence):
        return token_seconds

    def finish():
        return rig.http.post("/sessions/s2/finish", json={"reward": 0}).json()

    monkeypatch.setattr(stalls, "time_one_token", time_one_token)
    summary = wait_for_a_reply(rig, clock, "s2", silence, meanwhile=finish, **options)
    verdict = summary["status"], summary["cause"]
    assert verdict in {("excluded", "engine_stalled"), ("completed", None)}
    return summary["status"] == "excluded"


def wait_for_a_reply(rig, clock, name, seconds, tokens=PIECE, stream=True, meanwhile=lambda: None, written=0):
    """Keep a rollout's call silent for this long, and return what `meanwhile` then returns."""
    rig.open(name, task_id="t")
    held = rig.say(Say(list(range(1000, 1000 + tokens)), hold_after=written))
    asked = len(rig.ledger)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(
            rig.post, {"messages": [user("go")], "stream": stream, "max_tokens": tokens}, name
        )
        try:
            wait_until(lambda: len(rig.ledger) > asked and len(rig.ledger[-1].ids) == written)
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
    ("silence", "token_seconds", "is_excluded"),
    [
        # This is under two bursts' time.
        (15, None, False),
        # This is less than the first piece took, so only the probe can tell.
        (30, None, True),
        (30, 5, False),
        # The engine was still frozen when the probe came, and answered it late.
        (30, 25, True),
        # No first piece takes so long.
        (200, 5, True),
    ],
)
def test_behind_a_router_that_drops_aborts_the_probe_decides(
    rig, clock, monkeypatch, silence, token_seconds, is_excluded
):
    class Deaf(set):
        def add(self, rid):
            pass

    rig.engine.aborted = Deaf()
    monkeypatch.setattr(stalls, "_INTERRUPT_SECONDS", 0.01)
    wait_for_a_reply(rig, clock, "s1", 40)
    assert give_up_after(rig, clock, monkeypatch, silence, token_seconds) == is_excluded


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("written", "token_seconds", "is_excluded"),
    [
        # The call got nothing, or the engine was frozen for most of the minute, and is well again.
        (0, 0.01, True),
        (300, 0.01, True),
        # The policy rambled at a third of the probe's pace, or on an engine too busy to answer the probe.
        (1790, 0.01, False),
        (1790, None, False),
        # The engine is slow, and always was.
        (300, 0.2, False),
    ],
)
def test_the_tokens_that_an_abort_returns_decide(
    rig, clock, monkeypatch, stream, written, token_seconds, is_excluded
):
    monkeypatch.setattr(turn, "_UNWATCHED_TOKENS", 2048)
    options = {"tokens": 2000, "written": written, "stream": stream}
    assert give_up_after(rig, clock, monkeypatch, 60, token_seconds, **options) == is_excluded


@pytest.mark.parametrize(("seconds_ago", "is_outage"), [(None, False), (10, True), (59.9, False)])
async def test_time_that_a_failed_request_lost_is_not_the_policys(monkeypatch, seconds_ago, is_outage):
    async def time_one_token(sampler, silence):
        return 0.01

    monkeypatch.setattr(stalls, "time_one_token", time_one_token)
    monkeypatch.setattr(stalls, "time", SimpleNamespace(monotonic=lambda: 1000))
    call = Call("reply", "session", b"", print, 0)
    call.progress.most_unseen = 2048
    call.progress.failed_at = seconds_ago and 1000 - seconds_ago
    assert await stalls.Silence(call, 60, 0).is_outage(None, 0) == is_outage


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("tokens", "token_seconds", "cause", "verdict"),
    [
        (8, 0.01, "timeout", ("excluded", "engine_stalled")),
        # No wait makes an agent raise.
        (8, 0.01, "agent_error", ("failed", "agent_error")),
        # The policy rambled, the engine always was slow, or it is too busy to tell.
        (2000, 0.01, "timeout", ("failed", "timeout")),
        (8, 2, "timeout", ("failed", "timeout")),
        (8, None, "timeout", ("failed", "timeout")),
    ],
)
def test_a_freeze_that_ended_in_a_reply_excuses_a_later_timeout(
    rig, clock, monkeypatch, stream, tokens, token_seconds, cause, verdict
):
    async def probe(self):
        return token_seconds

    monkeypatch.setattr(turn, "_UNWATCHED_TOKENS", 2048)
    monkeypatch.setattr(Dispatcher, "_token_seconds", probe)
    wait_for_a_reply(rig, clock, "s1", 60, tokens, stream)
    summary = rig.http.post("/sessions/s1/finish", json={"status": "failed", "cause": cause}).json()
    assert (summary["status"], summary["cause"]) == verdict


@pytest.mark.parametrize(("life", "excuse"), [(999, "engine_error"), (1001, None)])
def test_retried_calls_excuse_a_timeout_if_they_took_a_tenth_of_its_time(monkeypatch, life, excuse):
    lost = lost_time.LostTime()

    def at(now):
        monkeypatch.setattr(lost_time, "time", SimpleNamespace(time=lambda: now))
        return lost

    # Two calls that fail side by side lose these 60 s once.
    for request in "ab":
        at(110).note_failure(request, 100, "engine_error")
    for request in "ab":
        at(160).note_call(request)
    # The policy was at work until its other call was answered, so this loses 40 s.
    at(300).note_failure("c", 300, "engine_error")
    at(500).note_reply()
    at(540).note_call("c")
    # A failure that the agent ignores costs nothing.
    at(600).note_failure("d", 600, "engine_error")
    at(900).note_call("e")
    assert lost.excuse(life, None) == excuse


@pytest.mark.parametrize(
    ("calls", "choices", "status"), [(1, 1, "excluded"), (2, 1, "failed"), (1, 2, "failed")]
)
def test_a_call_that_waits_behind_the_policys_own_is_no_stall(
    rig, clock, monkeypatch, calls, choices, status
):
    async def time_one_token(sampler, silence):
        return 0.01

    monkeypatch.setattr(stalls, "time_one_token", time_one_token)
    monkeypatch.setattr(turn, "_UNWATCHED_TOKENS", 2048)
    rig.open("s1", task_id="t")
    # The first reply rambles and fills the engine, unless it is the only one.
    written = [1790, 0][2 - calls * choices :]
    held = [rig.say(Say(list(range(1000, 3000)), hold_after=count)) for count in written]
    with ThreadPoolExecutor(calls) as pool:
        try:
            for number in range(calls):
                pool.submit(
                    rig.post, {"messages": [user(f"go {number}")], "max_tokens": 2000, "n": choices}, "s1"
                )
            wait_until(lambda: sorted(len(entry.ids) for entry in rig.ledger) == sorted(written))
            clock.now += 60
            summary = rig.http.post(
                "/sessions/s1/finish", json={"status": "failed", "cause": "timeout"}
            ).json()
        finally:
            for reply in held:
                reply.release.set()
    assert summary["status"] == status


@pytest.mark.parametrize(("second_probe", "status"), [(0.01, "excluded"), (7, "failed"), (None, "failed")])
def test_an_earlier_freeze_does_not_make_the_next_one_usual(rig, clock, monkeypatch, second_probe, status):
    probes = iter([7, second_probe])

    async def time_one_token(sampler, silence):
        return next(probes)

    def finish():
        # The silence is a fifth of the session's life.
        monkeypatch.setattr(dispatcher, "time", SimpleNamespace(time=lambda: time.time() + 100))
        return rig.http.post("/sessions/s2/finish", json={"status": "failed", "cause": "timeout"}).json()

    monkeypatch.setattr(stalls, "time_one_token", time_one_token)
    wait_for_a_reply(rig, clock, "s1", 500)
    assert wait_for_a_reply(rig, clock, "s2", 20, meanwhile=finish)["status"] == status
