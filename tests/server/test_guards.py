"""Who gets in, and how much they may ask."""

import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from rolltap.errors import SetupError
from rolltap.templates.loading import load_template
from tests.support import models
from tests.support.rig import user, wait_until
from tests.support.scripted import Say

ADMIN_KEY = "the-admin-key"
BODY = {"messages": [user("Hello.")], "input": "Hello.", "max_tokens": 9}
PUBLIC = {"/healthz", "/readyz"}


@pytest.fixture
def plain_rig(make_rig):
    return lambda **settings: make_rig(None, models.SMOLLM2, **settings)


def routes_of(rig):
    for route in rig.gateway._server.app.routes:
        for method in sorted(route.methods - {"HEAD"}):
            yield method, route.path


def send(rig, method, path, key, *, in_path="unused"):
    target = re.sub(r"\{.*?\}", "victim", path.replace("{key}", in_path))
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.request(method, rig.url + target, json=BODY, headers=headers, verify=False)


def test_every_route_with_no_key_anothers_key_and_a_finished_key(plain_rig, caplog):
    caplog.set_level(logging.DEBUG, "rolltap")
    rig = plain_rig(admin_key=ADMIN_KEY)
    keys = {name: rig.open(name)["api_key"] for name in ("victim", "other", "finished")}
    rig.say(*["Hi."] * 99)
    rig.chat([user("A secret.")], keys["victim"])
    rig.finish("finished")
    before = rig.summary("victim")
    forged = keys["other"].replace("other", "victim")

    walked = 0
    for method, path in routes_of(rig):
        for key, for_agents in [
            (None, 401),
            ("victim", 401),
            (forged, 401),
            (keys["other"], 200),
            (keys["finished"], 410),
        ]:
            answer = send(rig, method, path, key, in_path=key or "none")
            if path in PUBLIC or (path.startswith("/ui") and not path.startswith("/ui/api")):
                assert "victim" not in answer.text.replace(path, "") or answer.status_code == 404
            else:
                assert answer.status_code == (for_agents if "/v1/" in path else 401), (method, path, key)
                assert answer.headers.get("X-Rolltap-Session") in (None, "other")
            walked += 1
    assert walked > 150 and rig.summary("victim") == before

    rig.finish("other")
    rig.stop()
    written = b"".join(path.read_bytes() for path in rig.store.rglob("*") if path.is_file())
    gateways_log = "".join(
        r.getMessage() for r in caplog.records if r.name.startswith(("rolltap", "uvicorn"))
    )
    for secret in (ADMIN_KEY, *(key.rpartition(".")[2] for key in keys.values())):
        assert secret.encode() not in written and secret not in gateways_log
    rig.start()
    assert rig.chat([user("Again.")], keys["victim"])["content"] == "Hi."


def test_a_session_id_never_becomes_a_path(plain_rig):
    rig = plain_rig()
    assert rig.http.post("/sessions", json={"session_id": "../out"}).status_code == 400
    rig.say("Hi.")
    rig.chat([user("Hello.")], "distinctive")
    rig.finish("distinctive")
    assert not [path for path in rig.store.rglob("*") if "distinctive" in path.name]


def test_remote_model_code_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError):
        load_template(str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({}, {"Origin": "https://site.example"}, 403),
        ({}, {"Origin": "null"}, 403),
        ({}, {"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({}, {"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({}, {"Host": "localhost.example"}, 403),
        ({}, {"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({}, {"Host": "host.docker.internal:8100"}, 200),
        ({"open": True}, {"Host": "gateway"}, 200),
        ({"open": True}, {"Host": "gateway", "Origin": "http://gateway"}, 200),
        ({"open": True}, {"Host": "gateway.example"}, 200),
        ({"open": True}, {"Host": "gateway.example", "Accept-Language": "*", "Sec-Fetch-Mode": "cors"}, 200),
        ({"open": True}, {"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"open": True}, {"Host": "rebound.example", "Accept-Language": "en"}, 403),
        ({"open": True}, {"Origin": "https://site.example"}, 403),
        ({"admin_key": ADMIN_KEY}, {"Host": "gateway.example"}, 200),
    ],
)
def test_a_web_page_cannot_drive_a_gateway_with_no_key(plain_rig, settings, headers, status):
    assert plain_rig(**settings).http.post("/sessions", headers=headers).status_code == status


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def test_oversized_requests_are_refused_and_leave_nothing(plain_rig):
    rig = plain_rig(max_body=5)
    long = b" " * 5_000_001
    cases = {
        "--max-body": rig.post(long),
        "over 5,000,000": rig.http.post("/v1/messages", content=iter([long[:99], long])),
        "commas and brackets": rig.post(b'{"messages":[' + b"0," * 2_000_001 + b"0]}"),
        "64 deep": rig.post(BODY | {"chat_template_kwargs": {"a": nested(64)}}),
        "nests": rig.http.post("/sessions", json={"metadata": {"a": nested(64)}}),
        "not valid JSON": rig.post(b'{"messages":' + b"[" * 99_999),
        "20,000 messages": rig.post({"messages": [user("")] * 20_001}),
        "maximum context length": rig.post({"messages": [user("a" * 4_000_000)]}),
    }
    assert [answer.status_code for answer in cases.values()] == [413] * 3 + [400] * 5
    assert all(words in answer.text for words, answer in cases.items())
    assert not rig.ledger and rig.http.get("/sessions/s1").status_code == 404


def test_a_full_gateway_says_when_to_retry_and_does_not_blame_the_agent(plain_rig):
    rig = plain_rig(max_sessions=2, max_calls=1)
    rig.open("s1"), rig.open("s2")
    held = rig.say(Say("Hi.", hold_after=1))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(rig.post, BODY)
        wait_until(lambda: rig.ledger)
        refused = [rig.post(BODY, "s2"), rig.post(BODY, "s3"), rig.http.post("/sessions")]
        held.release.set()
    assert running.result().status_code == 200
    assert [(answer.status_code, answer.headers["Retry-After"]) for answer in refused] == [(429, "1")] * 3
    assert rig.finish("s2", reward=0, status="failed")[0]["status"] == "excluded"
    assert rig.open("s3")


def test_the_bodies_in_memory_are_capped(plain_rig):
    rig = plain_rig(max_body=0.01)
    says = [rig.say(Say("Hi.", hold_after=1)) for _ in range(16)]
    body = json.dumps(BODY).encode().ljust(10_000)
    with ThreadPoolExecutor(16) as pool:
        running = [pool.submit(rig.post, body) for _ in says]
        wait_until(lambda: len(rig.ledger) == 16)
        refused = rig.post(body)
        for say in says:
            say.release.set()
    assert refused.status_code == 429 and all(call.result().status_code == 200 for call in running)
    rig.say("Hi.")
    assert rig.post(body).status_code == 200


@pytest.mark.parametrize("budget", [{"turn_budget": 1}, {"token_budget": 3}])
def test_dropping_a_stream_does_not_get_round_a_budget(plain_rig, budget):
    rig = plain_rig(disconnect_grace=0)
    rig.open(**budget)
    rig.say(Say([1000, 1001, 1002, 1003], hold_after=2), "Cheap.")
    body = BODY | {"stream": True, "logprobs": True}
    with rig.http.stream("POST", "/sessions/s1/v1/chat/completions", json=body) as answer:
        seen = 0
        for line in answer.iter_lines():
            if (seen := seen + line.count('"logprob":')) == 2:
                break
    wait_until(lambda: rig.ledger[0].finish)
    second = rig.post(BODY)
    if "turn_budget" in budget:
        assert second.json()["error"]["code"] == "budget_exceeded"
    else:
        assert second.json()["usage"]["completion_tokens"] == 1
