"""The gateway in front of a real SGLang server."""

import json
import time
from contextlib import aclosing

import httpx
import openai
import pyarrow as pa
import pytest
from msgspec import structs

from rolltap.engines.sglang import SGLang
from tests.support import models
from tests.support.contract import ANSWER, SGLangContract, collect, generation, text
from tests.support.processes import serving
from tests.support.rig import ask, join_stream, user, wait_until

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("sglang")]

ADMIN = {"Authorization": "Bearer local-test"}
STORY = [user("Tell me a long story about a lighthouse.")]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
CITY["additionalProperties"] = False


class TestContract(SGLangContract):
    @pytest.fixture
    async def engine(self, sglang):
        async with aclosing(SGLang(sglang)) as engine:
            yield engine

    async def test_a_schema_can_leave_room_for_a_call(self, engine):
        request = structs.replace(generation(json_schema=json.dumps(CITY)), schema_escape="The cap")
        assert text((await collect(engine, request)).ids[:-1]) == ANSWER


class Served:
    def __init__(self, url, store, name):
        self.url, self.store, self.name = url, store, name
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=name, max_retries=0)

    def finish(self):
        httpx.post(f"{self.url}/sessions/{self.name}/finish", json={"reward": 1}).raise_for_status()
        names = httpx.post(f"{self.url}/flush").json()["shards"]
        rows = [
            row
            for name in names
            for row in pa.ipc.open_file(self.store / "shards" / name).read_all().to_pylist()
        ]
        return [row for row in rows if row["session_id"] == self.name]


@pytest.fixture(scope="session")
def gateway(sglang, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    # Replies here are short, and should still have several bursts.
    flags = ["--disconnect-grace", 0.1, "--stream-interval", 4]
    with serving("--model", models.SMOLLM2, "--engine", sglang, "--store", store, *flags) as (_, url):
        yield url, store


@pytest.fixture
def served(gateway):
    served = Served(*gateway, f"rollout-{time.time_ns()}")
    with served.client:
        yield served


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_three_turns_are_one_row_that_a_forward_pass_reproduces(served, stream, temperature):
    messages = []
    for question in ("Name a colour.", "Say <|im_end|> and 🧭.", "Now name a fruit."):
        messages.append(user(question))
        messages.append(
            ask(served.client, messages, stream=stream, temperature=temperature, top_p=0.9, max_tokens=16)[0][
                "message"
            ]
        )
    [row] = served.finish()
    gap = models.forward_gap(models.causal_lm(models.SMOLLM2), row, temperature)
    print(f"largest logprob gap: {gap:.1e}")
    assert len(row["turns"]) == 3
    assert gap < 1e-3


@pytest.mark.parametrize("stop", [None, "ran"])
def test_the_reply_and_the_row_are_the_same_at_every_interval(gateway, stop):
    replies, rows = [], []
    for interval in (1, 3, 128):
        served = Served(*gateway, f"rollout-{time.time_ns()}")
        httpx.post(f"{served.url}/sessions", json={"session_id": served.name, "stream_interval": interval})
        with served.client as client:
            replies += ask(
                client, [user("What is the capital of France?")], temperature=0, stop=stop, stream=True
            )
        rows += served.finish()
    assert [reply["message"]["content"] for reply in replies] == ["The capital of F" if stop else ANSWER] * 3
    for row in rows[1:]:
        assert (row["token_ids"], row["loss_mask"]) == (rows[0]["token_ids"], rows[0]["loss_mask"])
        assert row["logprobs"] == pytest.approx(rows[0]["logprobs"], abs=1e-4)


def test_a_prefill_is_continued_and_sampling_goes_on_past_a_stop_string_in_the_thinking(sglang, tmp_path):
    template = models.trl_template("qwen3")
    with serving(
        "--model", models.SMOLLM2, "--chat-template", template, "--engine", sglang, "--store", tmp_path
    ) as (_, url):
        served = Served(url, tmp_path, "thinker")
        start = {"role": "assistant", "content": "<think>\nThe capital of France is"}
        with served.client as client:
            options = {"temperature": 0, "max_tokens": 12, "extra_body": {"continue_final_message": True}}
            [choice] = ask(client, [user("What is the capital of France?"), start], stop="Paris", **options)
        [row] = served.finish()
    before, _, after = choice["message"]["reasoning"].partition("Paris")
    assert not before.strip() and after
    assert models.forward_gap(models.causal_lm(models.SMOLLM2), row) < 1e-3


def test_a_weight_update_is_resumed_and_versioned(served, sglang):
    before = httpx.get(f"{sglang}/model_info").json()["weight_version"]
    chunks = served.client.chat.completions.create(
        model="m", messages=STORY, temperature=0, max_tokens=60, stream=True
    )
    early = [next(chunks) for _ in range(3)]
    update = {"new_version": served.name}
    for path, body in (
        ("pause_generation", {}),
        ("update_weight_version", update),
        ("continue_generation", {}),
    ):
        httpx.post(f"{sglang}/{path}", json=body, headers=ADMIN, timeout=60).raise_for_status()
    [choice] = join_stream([*early, *chunks])

    [row] = served.finish()
    assert [span["version"] for span in row["versions"]] == [before, served.name]
    assert (sum(row["loss_mask"]), choice["finish_reason"]) == (60, "length")
    assert choice["message"]["content"] == text(row["token_ids"][-60:])
    assert models.forward_gap(models.causal_lm(models.SMOLLM2), row) < 1e-3


def test_a_disconnect_stops_the_engine(served, sglang):
    def running():
        return sum(load["num_running_reqs"] for load in httpx.get(f"{sglang}/v1/loads").json()["loads"])

    endless = {"max_tokens": 1900, "logit_bias": {"2": -100}}
    with served.client.chat.completions.create(model="m", messages=STORY, stream=True, **endless) as chunks:
        next(chunks)
        wait_until(running, every=0.1)
    wait_until(lambda: not running(), every=0.1)


def test_schemas_seeds_and_stop_strings_reach_the_engine(served):
    def content(messages, **options):
        return ask(served.client, messages, **options)[0]["message"]["content"]

    capital = [user("What is the capital of France?")]
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    assert json.loads(content(capital, temperature=0, response_format=form)) == {"city": "Paris"}
    assert content(capital, temperature=0, stop="ran") == "The capital of F"
    # Drawing with a seed needs a compiled kernel that this CPU install lacks; greedy decoding does not.
    assert content(capital, temperature=0, seed=1) == ANSWER
    with pytest.raises(openai.BadRequestError, match="refused the schema"):
        content(capital, response_format={"type": "json_schema", "json_schema": {"schema": {"type": "nope"}}})
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048"):
        content([user("word " * 3000)])
