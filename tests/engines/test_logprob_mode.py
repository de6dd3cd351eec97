"""The gateway finds out by itself what an engine's logprobs mean."""

import pytest

from rolltap.engines import sampler
from tests.support.rig import user

pytestmark = pytest.mark.real


@pytest.mark.parametrize(
    ("engine_type", "mode", "recorded"),
    [
        ("sglang", "raw", "raw"),
        ("sglang", "temperature", "temperature"),
        ("vllm", "processed", "processed"),
        ("sglang", None, "temperature"),
        ("vllm", None, "raw"),
    ],
)
def test_the_first_row_already_has_the_measured_mode(make_rig, monkeypatch, engine_type, mode, recorded):
    monkeypatch.setattr(sampler, "_RESTART_SECONDS", 1e9)
    rig = make_rig(engine_type=engine_type)
    rig.engine.logprob_mode = mode
    rig.http.get("/readyz").raise_for_status()
    assert rig.engine.trials == 0
    trials = []
    for key in ("s1", "s2"):
        rig.say("fine")
        rig.chat([user("go")], key, temperature=0.7)
        assert rig.finish(key)[0]["turns"][0]["logprob_mode"] == recorded
        trials.append(rig.engine.trials)
    assert trials[0] == trials[1] > 0


@pytest.mark.parametrize("is_seen", [True, False])
def test_an_engine_that_restarts_in_another_mode_is_measured_again(rig, monkeypatch, is_seen):
    def recorded_mode(key):
        rig.say("fine")
        rig.chat([user("go")], key, temperature=0.7)
        return rig.finish(key)[0]["turns"][0]["logprob_mode"]

    rig.engine.logprob_mode = "raw"
    assert recorded_mode("s1") == "raw"
    rig.engine.logprob_mode = "temperature"
    if is_seen:
        rig.engine.refusals.append((503, None))
    else:
        monkeypatch.setattr(sampler, "_RESTART_SECONDS", 0)
    assert recorded_mode("s2") == "temperature"
