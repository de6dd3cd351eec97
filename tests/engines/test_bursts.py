"""A stream's tokens come in bursts, and nothing else depends on how large those are."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rolltap.engines import http
from rolltap.engines.base import Chunk
from rolltap.engines.http import bursts
from rolltap.server import relay, turn
from tests.support.rig import WEIGH, Rig, ask, call_text, think, user, wait_until
from tests.support.scripted import Say

ENGINES = {
    "cumulative": {},
    "incremental": {"engine": {"incremental": True}},
    "0.5.15": {"engine": {"release": "0.5.15"}},
    "router": {"engine": {"router": True}},
    "no tokenizer": {"engine": {"flags": {"skip_tokenizer_init": True}}},
    "vllm": {"engine_type": "vllm", "engine": {"flags": {"enable_scale_out": True}}},
    "vllm 0.24": {"engine_type": "vllm", "engine": {"release": "0.24.0"}},
}
ROLLOUT = {"task_id": "t"}
QUICK = ("cumulative", "incremental", "vllm")

texts = st.lists(
    st.sampled_from(["lantern", " 🧭", "\n\n", " 日本語", " Obs", "ervation:", " lit"]), max_size=12
).map("".join)
bodies = texts | st.builds(lambda text, item: text + call_text(item=item), texts, texts)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[] if name in QUICK else pytest.mark.real) for name in ENGINES],
)
def shared_rig(request, tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("store"), **ENGINES[request.param])
    rig.names = (f"burst-{index}" for index in itertools.count())
    yield rig
    rig.close()


def play(rig, says, spec, **options):
    """The reply, and what is trained of it."""
    name = next(rig.names)
    # The engine samples on for a moment after a stop string that only the gateway knows.
    wait_until(lambda: all(entry.finish for entry in rig.ledger))
    rig.engine.reset()
    rig.say(*says)
    rig.open(name, **spec)
    [choice] = ask(rig.client(name), [user("go")], tools=[WEIGH], logprobs=True, **options)
    for call in choice["message"].get("tool_calls", ()):
        del call["id"]
    [row] = rig.rows(name)
    sampled = [pair for entry in rig.ledger for pair in zip(entry.ids, entry.logprobs, strict=True)]
    trained = list(itertools.compress(zip(row["token_ids"], row["logprobs"], strict=True), row["loss_mask"]))
    assert trained == sampled[: len(trained)]
    return choice, row["token_ids"], trained, row["turns"][0]["finish_reason"]


@settings(max_examples=15)
@given(
    text=bodies | st.builds(think, texts, bodies),
    intervals=st.lists(st.integers(2, 9) | st.none(), min_size=1, max_size=2, unique=True),
    stop=st.sampled_from([None, "Observation:", "ter", "本"]),
    abort_after=st.none() | st.integers(0, 20),
    retracted=st.booleans(),
    max_tokens=st.none() | st.integers(1, 30),
)
def test_the_reply_and_the_row_are_the_same_at_every_interval(
    shared_rig, text, intervals, stop, abort_after, retracted, max_tokens
):
    retracted &= "engine_type" not in shared_rig.settings
    say = Say(shared_rig.engine.odd_ids(text), abort_after=abort_after, retracted=retracted)
    whole = play(shared_rig, [say], {}, stop=stop, max_tokens=max_tokens)
    for interval in (1, *intervals):
        spec = {"stream_interval": interval} | ROLLOUT
        assert play(shared_rig, [say], spec, stop=stop, max_tokens=max_tokens, stream=True) == whole


@pytest.mark.real
@pytest.mark.parametrize(
    ("length", "options", "budgets"),
    [
        (7, {}, [8]),
        (8, {}, [8, 92]),
        (20, {}, [8, 92]),
        (20, {"max_tokens": 8}, [8]),
        (20, {"max_tokens": 9}, [8, 1]),
    ],
)
def test_a_rollouts_long_reply_goes_on_as_a_stream(shared_rig, monkeypatch, length, options, budgets):
    monkeypatch.setattr(turn, "_UNWATCHED_TOKENS", 8)
    ids = list(range(1000, 1000 + length))
    options = {"max_tokens": 100} | options
    whole = play(shared_rig, [Say(ids)], {}, **options)
    says = [Say(ids), Say(ids[8:])][: len(budgets)]
    assert play(shared_rig, says, ROLLOUT, stream=True, **options) == whole
    asked = [(entry.params["max_new_tokens"], entry.request["stream"]) for entry in shared_rig.ledger]
    assert asked == list(zip(budgets, (False, True), strict=False))


@pytest.mark.real
def test_a_stop_string_is_found_across_the_end_of_the_first_piece(shared_rig, monkeypatch):
    ids = shared_rig.tokenizer.encode("one two three four five six")
    monkeypatch.setattr(turn, "_UNWATCHED_TOKENS", 3)
    choice, *_ = play(shared_rig, [Say(ids), Say(ids[3:])], ROLLOUT, stream=True, stop="three four")
    assert (choice["message"]["content"], choice["finish_reason"]) == ("one two ", "stop")


@pytest.mark.real
@pytest.mark.parametrize(
    "options", [{"seed": 1}, {"presence_penalty": 1}, {"response_format": {"type": "json_object"}}]
)
def test_sampling_that_would_start_afresh_is_never_split(rig, options):
    rig.open(**ROLLOUT)
    rig.say("{}", "{}")
    for max_tokens in (2048, 2049):
        rig.chat([user("go")], stream=True, max_tokens=max_tokens, **options)
    asked = [(entry.params["max_new_tokens"], entry.params.get("stream_interval")) for entry in rig.ledger]
    assert asked == [(2048, None), (2049, 512)]


@pytest.mark.real
def test_a_rollouts_stream_is_kept_alive_until_its_first_piece_comes(rig, monkeypatch):
    monkeypatch.setattr(relay, "KEEP_ALIVE_SECONDS", 0.01)
    rig.open(**ROLLOUT)
    held = rig.say(Say("lit", hold_after=1))
    body = {"messages": [user("go")], "stream": True}
    with rig.http.stream("POST", "/sessions/s1/v1/chat/completions", json=body) as response:
        lines = response.iter_lines()
        assert next(lines) == ": keep-alive"
        held.release.set()
        assert '"content":"lit"' in "".join(lines)


@pytest.mark.parametrize(
    ("flag", "own", "asked"), [({}, None, None), ({"stream_interval": 1}, None, 1), ({}, 5, 5)]
)
def test_the_flag_and_the_session_set_what_the_engine_is_asked(make_rig, flag, own, asked):
    rig = make_rig(**flag)
    rig.open(stream_interval=own, task_id="t")
    rig.say("lit", "lit")
    rig.chat([user("go")], stream=True)
    rig.chat([user("go")])
    assert [entry.params.get("stream_interval") for entry in rig.ledger] == [asked, None]
    assert rig.http.post("/sessions", json={"stream_interval": 0}).status_code == 400


def test_the_first_token_does_not_wait_for_a_burst(rig):
    [first] = rig.tokenizer.encode("lit")
    held = rig.say(Say([first] * 3, hold_after=1))
    with rig.client().chat.completions.create(model="m", messages=[user("go")], stream=True) as chunks:
        assert next(chunks).choices[0].delta.content == "lit"
        held.release.set()
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "litlit"


class Response:
    """This stands for aiohttp's response and its connection. Each event's data is its number of tokens."""

    def __init__(self, *reads):
        self.reads = reads
        self.pauses = 0
        self.reading = True
        self.content = self.connection = self.transport = self

    async def iter_any(self):
        for read in self.reads:
            assert self.reading
            yield read

    def pause_reading(self):
        self.pauses += 1
        self.reading = False

    def resume_reading(self):
        self.reading = True

    def is_closing(self):
        return False


@pytest.mark.parametrize(
    ("reads", "interval", "sizes", "pauses"),
    [
        ([b"data: 1\n\n", b"data: 8\n\n", b"data: 8\n\ndata: 8\n\n"], 8, [1, 8, 16], 0),
        ([b"data: 1\n\n", b"data: 1\n\nda", b"ta: 1\n\ndata: 1\n\n"], 8, [1, 1, 2], 2),
        ([b"data: 1\n\n", b"data: 1\n\n", b"data: 1\n\n"], 1, [1, 1, 1], 0),
        ([b"data: 1\n\n", b"data: " + b"0" * 4000 + b"1\n\n"] * 2, 8, [1, 1, 1, 1], 3),
        ([b"data: 1\n\n", (b"data: " + b"0" * 4000 + b"1\n\n") * 20], 8, [1, 20], 0),
    ],
)
async def test_only_an_engine_that_ignores_the_interval_is_made_to_wait(
    reads, interval, sizes, pauses, monkeypatch
):
    monkeypatch.setattr(http, "_GATHER_SECONDS", 0)

    def read(events):
        return [Chunk([7] * int(event), [0] * int(event)) for event in events]

    response = Response(*reads)
    assert [len(burst.ids) async for burst in bursts(response, read, interval)] == sizes
    assert response.pauses == pauses
