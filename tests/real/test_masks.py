"""The trainer reproduces what a real SGLang server sampled with top-p and top-k."""

from contextlib import aclosing

import httpx
import openai
import pytest
import torch
from msgspec import structs

import rolltap
from rolltap.config import GatewayConfig
from rolltap.engines import sampler
from rolltap.engines.sglang import SGLang
from rolltap_trainers.local.logprobs import MicroBatch, logprobs
from rolltap_trainers.rows import rows_of
from tests.support import models
from tests.support.contract import generation
from tests.support.rig import ask, user

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("sglang")]

STORY = "Tell me a long story about a lighthouse."
CALLS = [{"top_p": 0.9}, {"extra_body": {"top_k": 20}, "temperature": 0.7}]


def test_the_trainers_logprobs_are_the_recorded_ones_only_within_the_masks(sglang, tmp_path, monkeypatch):
    # Streams are then renewed after a few tokens, unless the server sends each mask once.
    monkeypatch.setattr(sampler, "_MAX_REPEATED_MASK_IDS", 50)
    with (
        rolltap.Gateway(models.SMOLLM2, engine=sglang, store=tmp_path, stream_interval=1) as gateway,
        openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="chat-1", max_retries=0) as client,
    ):
        messages = []
        for options in CALLS:
            for stream in (False, True):
                messages.append(user("Go on." if messages else STORY))
                [choice] = ask(client, messages, stream=stream, max_tokens=8, **options)
                messages.append(choice["message"])
        httpx.post(f"{gateway.url}/sessions/chat-1/finish", json={"reward": 1}).raise_for_status()
        httpx.post(f"{gateway.url}/flush").raise_for_status()
    plain = rows_of(rolltap.read(tmp_path))
    rows = [row.with_inexact_marked() for row in plain]
    assert sorted(turn.sampling.top_k for row in rows for turn in row.trained_turns()) == [20, 20, 2048, 2048]
    assert not any(row.inexact.any() for row in rows)

    model = models.causal_lm(models.SMOLLM2)
    batch, plain_batch = (MicroBatch.of(either, torch.device("cpu")) for either in (rows, plain))
    with torch.no_grad():
        masked, unmasked = logprobs(model, batch, 1.0), logprobs(model, plain_batch, 1.0)
    gap, bias = ((values - batch.inference_logprobs).abs().max() for values in (masked, unmasked))
    print(f"largest logprob gap: {gap:.1e} with masks, {bias:.1e} without")
    stored = rolltap.read(tmp_path)["sampling_masks"].nbytes / len(masked)
    print(f"masks take {stored:.0f} bytes for each sampled token")
    assert gap < 1e-4
    assert bias > 1e-2
    assert torch.allclose(unmasked, plain_batch.inference_logprobs, atol=1e-3)


async def test_a_call_whose_masks_the_server_refuses_is_answered(sglang, stream, monkeypatch, caplog):
    # The gateway then asks for a larger top-k than the server allows with masks.
    monkeypatch.setattr("rolltap.engines.sglang_info.ServerInfo.mask_top_k", 5000)
    request = generation(stream=stream, temperature=1, top_p=0.9, max_tokens=2)
    async with aclosing(SGLang(sglang)) as engine:
        sample = await sampler.Sampler(engine, GatewayConfig(model=models.SMOLLM2)).sample(
            structs.replace(request, wants_masks=True), lambda chunk: None
        )
    assert sample.ids
    assert (sample.masks, sample.sampling.top_k) == ([], None)
    assert "return_sampling_mask requires" in caplog.text
