"""An app's replies are recorded with their sampling masks, and never fail because of them."""

from contextlib import aclosing

import msgspec
import numpy as np
import pytest

from rolltap.config import GatewayConfig
from rolltap.engines import sampler
from rolltap.engines.base import Generation
from rolltap.engines.pool import EnginePool
from rolltap.engines.sampler import Sampler
from rolltap.engines.sglang import SGLang
from rolltap.engines.sglang_info import ServerInfo
from rolltap.sampling import Sampling
from tests.support import models
from tests.support.rig import ask, user
from tests.support.scripted import Say, ScriptedEngine, mask_of

FLAGS = {"sampling_mask_max_tokens": 4096}
IDS = list(range(500, 510))
# This is how SGLang ends a request whose mask is too large.
OVERFLOW = {
    "type": "abort",
    "status_code": 400,
    "message": "Sampling support exceeds --sampling-mask-max-tokens=4096. Lower top_k.",
}


@pytest.fixture
def server():
    server = ScriptedEngine(models.tokenizer(models.SMOLLM3), flags=FLAGS)
    yield server
    server.close()


async def sample_from(server, *, stream=False, wants_masks=True, consume=lambda chunk: None, **settings):
    sampling = Sampling(**{"temperature": 1, "max_tokens": 20} | settings)
    stop_ids = frozenset([server.tokenizer.eos_token_id])
    generation = Generation(
        "s", np.arange(5, dtype="i4"), sampling, stop_ids, stream, wants_masks=wants_masks
    )
    async with aclosing(SGLang(server.url)) as engine:
        return await Sampler(engine, GatewayConfig(model="any")).sample(generation, consume)


def asked(server):
    return [(entry.params["top_k"], "return_sampling_mask" in entry.request) for entry in server.ledger]


def assert_masked(sample):
    assert [mask.ids for mask in sample.masks] == list(map(mask_of, sample.ids))
    assert [mask.logprob * 2 for mask in sample.masks] == sample.logprobs


@pytest.mark.parametrize(
    ("settings", "top_k", "is_masked"),
    [
        ({"top_p": 0.9}, 2048, True),
        ({"min_p": 0.1, "top_k": 0}, 2048, True),
        ({"top_p": 0.9, "top_k": 5000}, 2048, True),
        ({"top_k": 20}, 20, True),
        ({"top_k": 5000}, 5000, False),
        ({"top_k": 1}, 1, False),
        ({"top_p": 1}, None, False),
        ({"top_p": 0.9, "temperature": 0}, None, False),
        ({"top_p": 0.9, "presence_penalty": 1}, None, False),
        ({"top_p": 0.9, "wants_masks": False}, None, False),
    ],
)
async def test_masks_are_asked_for_only_where_they_make_a_turn_exact(server, settings, top_k, is_masked):
    server.say(IDS)
    sample = await sample_from(server, **settings)
    assert asked(server) == [(top_k or -1, is_masked)]
    assert (sample.sampling.top_k, bool(sample.masks)) == (top_k, is_masked)


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        (FLAGS | {"disaggregation_mode": "null"}, 2048),
        (FLAGS | {"disaggregation_mode": "decode"}, None),
        (FLAGS | {"speculative_algorithm": "EAGLE"}, None),
        ({"version": "0.5.8"}, None),
    ],
)
def test_which_servers_have_masks(info, expected):
    assert msgspec.convert(info, ServerInfo).mask_top_k == expected


async def test_behind_a_router_the_sampling_is_left_alone_and_the_log_says_why(server, caplog):
    server.info_routes = False
    server.say(IDS)
    sample = await sample_from(server, top_p=0.9)
    assert (asked(server), sample.sampling.top_k, sample.masks) == ([(-1, False)], None, [])
    assert "has no sampling masks" in caplog.text


async def test_a_pool_takes_the_smallest_limit(server):
    other = ScriptedEngine(server.tokenizer, flags={"sampling_mask_max_tokens": 100})
    async with aclosing(EnginePool([SGLang(server.url), SGLang(other.url)])) as pool:
        info = await pool.describe()
    other.close()
    assert (info.mask_top_k, info.repeats_masks) == (50, True)


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("retracted", [False, True])
async def test_masks_survive_an_abort(server, stream, incremental, retracted):
    server.incremental = incremental
    server.say(Say(IDS, abort_after=4, retracted=retracted))
    sample = await sample_from(server, stream=stream, top_p=0.9)
    assert (sample.ids[:-1], sample.resumes) == (IDS, 1)
    assert_masked(sample)


async def test_masks_end_with_the_stop_token_of_a_burst(server):
    server.say(Say(IDS, overrun=(7, 8)))
    sample = await sample_from(server, top_p=0.9)
    assert sample.ids[:-1] == IDS
    assert_masked(sample)


async def test_a_refusal_is_tried_again_with_the_apps_own_sampling(server, stream):
    server.say(Say(IDS, tamper=lambda output: output["meta_info"].update(finish_reason=OVERFLOW)), IDS)
    sample = await sample_from(server, stream=stream, top_p=0.9)
    assert asked(server) == [(2048, True), (-1, False)]
    assert (sample.ids[:-1], sample.masks, sample.sampling.top_k) == (IDS, [], None)


async def test_a_stream_goes_on_without_masks_after_an_overflow(server):
    def overflow(output):
        if output["meta_info"]["completion_tokens"] > 1:
            output["meta_info"]["finish_reason"] = OVERFLOW

    first = server.say(Say(IDS, hold_after=1, tamper=overflow))
    server.say(IDS[1:])
    sample = await sample_from(server, stream=True, top_p=0.9, consume=lambda chunk: first.release.set())
    assert asked(server) == [(2048, True), (2048, False)]
    assert (sample.ids[:-1], sample.masks, sample.sampling.top_k) == (IDS, [], 2048)


@pytest.mark.parametrize(
    ("field", "last"),
    [("mask", []), ("mask", [[7]]), ("mask", [None]), ("logprobs", [None]), ("logprobs", [-1e30])],
)
async def test_a_faulty_mask_costs_the_reply_only_its_masks(server, field, last):
    def spoil(output):
        output["meta_info"][f"output_token_sampling_{field}"][-1:] = last

    server.say(Say(IDS, tamper=spoil))
    sample = await sample_from(server, top_p=0.9)
    assert (sample.ids[:-1], sample.masks) == (IDS, [])


async def test_masks_that_are_too_large_are_not_kept(server, monkeypatch):
    monkeypatch.setattr(sampler, "_MAX_MASK_IDS", 10)
    server.say(IDS)
    sample = await sample_from(server, top_p=0.9)
    assert (sample.ids[:-1], sample.masks) == (IDS, [])


@pytest.mark.parametrize(("incremental", "requests"), [(False, 2), (True, 1)])
async def test_a_stream_that_repeats_large_masks_goes_on_in_a_new_request(
    server, monkeypatch, incremental, requests
):
    # The first four masks have nine IDs.
    monkeypatch.setattr(sampler, "_MAX_REPEATED_MASK_IDS", 8)
    server.incremental = incremental
    server.setup.flags = FLAGS | {"incremental_streaming_output": incremental}
    server.say(Say(IDS[:5], hold_after=None if incremental else 4), IDS[4:5])
    sample = await sample_from(server, stream=True, top_p=0.9)
    assert (sample.ids[:-1], sample.resumes, len(server.ledger)) == (IDS[:5], 0, requests)
    assert_masked(sample)


@pytest.mark.parametrize("flags", [FLAGS, FLAGS | {"skip_tokenizer_init": True}])
def test_each_choices_row_has_the_masks_of_its_tokens_up_to_a_stop_string(make_rig, flags):
    rig = make_rig(engine={"flags": flags})
    rig.say("one two three four", "five three six")
    ask(rig.client(), [user("go")], top_p=0.9, n=2, stop="three")
    rig.http.post("/sessions/s1/finish")
    rows = rig.shard_rows()
    assert sorted(map(rig.trained_text, rows)) == ["five three", "one two three"]
    for row in rows:
        tokens = zip(row["token_ids"], row["loss_mask"], strict=True)
        masks = [mask_of(token) if is_trained else [] for token, is_trained in tokens]
        assert row["sampling_masks"] == {
            "ids": [token for mask in masks for token in mask],
            "sizes": list(map(len, masks)),
            "logprobs": [value / 2 for value in row["logprobs"]],
        }
        assert '"top_k":2048' in row["turns"][0]["sampling"]
