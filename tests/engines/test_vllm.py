"""The vLLM engine, against exchanges recorded from vLLM 0.32.0 serving SmolLM2-135M-Instruct."""

import json
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import numpy as np
import openai
import pytest
from aiohttp import test_utils, web
from msgspec import structs

import rolltap
from rolltap.engines.vllm import VLLM
from rolltap.errors import ContextOverflow, EngineError
from tests.support import models
from tests.support.contract import ANSWER, collect, generation
from tests.support.scripted import PROBE

GENERATE, COMPLETIONS = "/inference/v1/generate", "/v1/completions"


def recorded(*names):
    """Their sampling calls."""
    files = (Path(__file__).parent / f"recordings/vllm_{name}.json" for name in names)
    exchanges = [exchange for file in files for exchange in json.loads(file.read_text())]
    return [one for one in exchanges if one["path"] in (GENERATE, COMPLETIONS, "/v1/models")]


def prompt_of(body):
    return body.get("token_ids") or body["prompt"]


def parameters_of(body):
    return body.get("sampling_params", body)


def choices_of(exchange):
    replies = exchange.get("events") or [exchange["response"]]
    return [reply["choices"][0] for reply in replies if reply != "[DONE]"]


def logprobs_of(exchange):
    found = [choice["logprobs"] for choice in choices_of(exchange)]
    return [
        value
        for part in found
        for value in part.get("token_logprobs") or [entry["logprob"] for entry in part["content"]]
    ]


def asked(exchange):
    """The generation that a recorded request stands for."""
    body = exchange["request"]
    given = parameters_of(body)
    schema = given.get("structured_outputs", {}).get("json")
    request = generation(
        stream=body.get("stream", False),
        alternatives=given.get("logprobs", 0),
        max_tokens=given["max_tokens"],
        stop=tuple(given.get("stop", ())) or None,
        json_schema=schema and json.dumps(schema),
    )
    return structs.replace(request, prompt=np.array(prompt_of(body), np.int32))


@asynccontextmanager
async def replaying(exchange):
    """A server with only the recorded route. Yields its URL, and the bodies posted to it by path."""
    posted = {}

    async def answer(request):
        if request.path == "/v1/models":
            return web.json_response(recorded("routes")[0]["response"])
        if request.path == "/weight_info":
            return web.json_response({"weight_version": "default"})
        if request.headers.get("X-Session-ID") == PROBE:
            raise web.HTTPBadRequest
        posted[request.path] = await request.json()
        if request.path != exchange["path"]:
            raise web.HTTPNotFound
        if "events" not in exchange:
            return web.json_response(exchange["response"], status=exchange["status"])
        events = (event if event == "[DONE]" else json.dumps(event) for event in exchange["events"])
        return web.Response(text="".join(f"data: {event}\n\n" for event in events))

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with test_utils.TestServer(app) as server:
        yield str(server.make_url("")), posted


@pytest.mark.parametrize(
    "exchange",
    recorded("stream", "stop_eos", "stop_string", "nonstream_logprobs", "pause_abort", "json_schema"),
)
async def test_a_recorded_reply_is_read_whole(exchange):
    request = asked(exchange)
    async with replaying(exchange) as (url, posted), aclosing(VLLM(url)) as engine:
        sample = await collect(engine, request)

    choices, sent = choices_of(exchange), posted[exchange["path"]]
    assert sample.ids == [token for choice in choices for token in choice["token_ids"]]
    assert sample.logprobs == logprobs_of(exchange)
    assert sample.finish == choices[-1]["finish_reason"]
    assert list(map(structs.asdict, sample.versions)) == (choices[-1].get("weight_versions") or [])
    assert {len(top) for top in sample.alternatives} == {request.alternatives} - {0}
    assert prompt_of(sent) == prompt_of(exchange["request"])
    ours, theirs = parameters_of(sent), parameters_of(exchange["request"])
    for name in ("max_tokens", "logprobs", "stop", "return_token_ids", "return_tokens_as_token_ids"):
        assert ours.get(name) == theirs.get(name)
    assert ("structured_outputs" in ours) == ("structured_outputs" in theirs)


@pytest.mark.parametrize("exchange", recorded("prompt_too_long"))
async def test_a_long_prompt_is_a_context_overflow(exchange):
    async with replaying(exchange) as (url, _), aclosing(VLLM(url)) as engine:
        with pytest.raises(ContextOverflow, match="2048"):
            await collect(engine, asked(exchange))


@pytest.mark.parametrize("exchange", recorded("stop_eos"))
async def test_logprobs_that_do_not_line_up_are_refused(exchange):
    choices_of(exchange)[0]["token_ids"].reverse()
    async with replaying(exchange) as (url, _), aclosing(VLLM(url)) as engine:
        with pytest.raises(EngineError, match="line up"):
            await collect(engine, asked(exchange))


async def test_a_closed_generation_is_aborted_by_its_full_name():
    exchange = next(one for one in recorded("stream") if one["path"] == GENERATE)
    exchange["events"] = exchange["events"][:2]
    async with (
        replaying(exchange) as (url, posted),
        aclosing(VLLM(url)) as engine,
        aclosing(engine.generate(asked(exchange))) as chunks,
    ):
        await anext(chunks)
    name = f"generate-tokens-{posted[GENERATE]['request_id']}"
    assert posted["/inference/v1/abort_requests"] == {"request_ids": [name]}


@pytest.mark.parametrize("exchange", recorded("stop_eos"))
async def test_a_row_is_exact_and_says_what_its_logprobs_mean(exchange, tmp_path):
    async with (
        replaying(exchange) as (url, posted),
        rolltap.Gateway(models.SMOLLM2, engine=url, engine_type="vllm", store=tmp_path) as gateway,
    ):
        session = await gateway.open_session()
        async with openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            reply = await client.chat.completions.create(model="any", messages=messages, temperature=0.7)
        await gateway.finish_session(session.session_id, reward=1)
        [row] = (await gateway.rows(session.session_id)).to_pylist()

    assert reply.choices[0].message.content == ANSWER
    assert prompt_of(posted[exchange["path"]]) == prompt_of(exchange["request"])
    assert row["turns"][0]["logprob_mode"] == "raw"
    assert [span["version"] for span in row["versions"]] == [
        "default" if exchange["path"] == GENERATE else None
    ]
    assert models.forward_gap(models.causal_lm(models.SMOLLM2), row) < 1e-3
