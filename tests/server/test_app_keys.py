"""An app's one key: given as --app-key, or sent to a gateway that has no admin key."""

import hashlib
import logging
from contextlib import closing

import aiohttp
import httpx
import pytest

from rolltap.config import GatewayConfig
from rolltap.server import forwarding
from rolltap.server.cluster.placement import Placement
from rolltap.server.cluster.router import Router
from rolltap.sessions.ids import slot_of
from rolltap.store.claims import _file_name
from tests.server.test_cluster import turns_by_worker
from tests.server.test_guards import ADMIN_KEY, BODY, PUBLIC, routes_of
from tests.support import models
from tests.support.processes import serving
from tests.support.rig import NO_CERTIFICATES, Rig, user
from tests.support.scripted import ScriptedEngine

APP_KEY = "the-app-key"
_CANDIDATES = [hashlib.sha256(bytes([number])).hexdigest()[:32] for number in range(20)]
# Each is at home on the gateway of its number, of two.
SECRETS = [next(key for key in _CANDIDATES if slot_of(key, 2) == number) for number in range(2)]
SESSION = "X-Rolltap-Session"


def plain_rig(make_rig, **settings):
    rig = make_rig(None, models.SMOLLM2, **settings)
    rig.say(*[f"Reply {number}." for number in range(99)])
    return rig


def respond(http, key, text="Hello.", after=None):
    """Call the Responses API, optionally going on from an earlier response."""
    body = {"input": text} | ({"previous_response_id": after.json()["id"]} if after else {})
    return http.post("/v1/responses", json=body, headers={"Authorization": f"Bearer {key}"})


def assert_nowhere(key, store, log):
    paths = list(store.rglob("*"))
    assert not [path for path in paths if path.name == _file_name(key)]
    assert not [path for path in paths if path.is_file() and key.encode() in path.read_bytes()]
    assert key not in log


def gateways_log(caplog):
    return "\n".join(r.getMessage() for r in caplog.records if r.name.startswith(("rolltap", "uvicorn")))


def test_an_app_key_opens_the_chat_routes_and_nothing_else(make_rig, caplog):
    caplog.set_level(logging.DEBUG, "rolltap")
    rig = plain_rig(make_rig, admin_key=ADMIN_KEY, app_key=APP_KEY)
    minted = rig.open("victim")["api_key"]
    rig.chat([user("A secret.")], minted)
    before, statuses = rig.summary("victim"), set()
    for method, path in routes_of(rig):
        if path in PUBLIC or (path.startswith("/ui") and not path.startswith("/ui/api")):
            continue
        target = path.replace("{key}", APP_KEY).replace("{model:path}", "m").replace("{id}", "victim")
        # A key in the path needs none in a header.
        headers = {"Authorization": "" if "{key}" in path else f"Bearer {APP_KEY}"}
        answer = rig.http.request(method, target, json=BODY, headers=headers)
        assert answer.status_code == (200 if "/v1/" in path else 401), (method, path)
        assert APP_KEY not in answer.text and answer.headers.get(SESSION) not in ("victim", APP_KEY)
        statuses.add(answer.status_code)
    assert statuses == {200, 401} and rig.summary("victim") == before

    for wrong in ("", "EMPTY", APP_KEY[:-1], f"{APP_KEY}x", ADMIN_KEY):
        refusal = rig.post(BODY, headers={"Authorization": "", "x-api-key": wrong})
        assert refusal.status_code == 401 and APP_KEY not in refusal.text
    assert rig.post(BODY, headers={"Authorization": "", "x-api-key": APP_KEY}).status_code == 200
    for name in ("victim", "new"):
        assert rig.post(BODY, APP_KEY, f"/sessions/{name}/v1/chat/completions").status_code == 401
    assert rig.post(BODY, APP_KEY, f"/sessions/{minted}/v1/chat/completions").headers[SESSION] == "victim"

    apps, agents = respond(rig.http, APP_KEY), respond(rig.http, minted)
    assert respond(rig.http, APP_KEY, "Go on.", apps).headers[SESSION] == apps.headers[SESSION]
    assert respond(rig.http, APP_KEY, "Go on.", agents).is_client_error
    assert respond(rig.http, minted, "Go on.", apps).is_client_error
    reward = rig.http.post(f"/sessions/{apps.json()['id']}/reward", json={"reward": 1})
    assert reward.json() == {"session_id": apps.headers[SESSION]}
    rig.stop()
    assert_nowhere(APP_KEY, rig.store, gateways_log(caplog))


def test_a_secret_names_no_session_until_it_is_opened(make_rig, caplog):
    caplog.set_level(logging.DEBUG, "rolltap")
    rig = plain_rig(make_rig)
    secret, name = SECRETS
    first, second = respond(rig.http, secret, "One."), respond(rig.http, secret, "Two.")
    assert len({first.headers[SESSION], second.headers[SESSION], secret}) == 3
    assert respond(rig.http, secret, "Go on.", first).headers[SESSION] == first.headers[SESSION]
    assert gateways_log(caplog).count("POST /sessions") == 1
    assert_nowhere(secret, rig.store, gateways_log(caplog))

    rig.open(name)
    assert respond(rig.http, name).headers[SESSION] == name
    rig.finish(name)
    assert respond(rig.http, name).status_code == 410
    for in_path in (f"rollout-{name}", "test"):
        assert rig.post(BODY, secret, f"/sessions/{in_path}/v1/responses").headers[SESSION] == in_path
    assert (
        not rig.post(BODY, path=f"/sessions/rt1.s1.{secret}/v1/responses").headers[SESSION].endswith(secret)
    )
    rig.stop()
    assert_nowhere(secret, rig.store, gateways_log(caplog))


@pytest.mark.real
def test_another_gateway_on_the_store_knows_an_opened_id_from_a_secret(make_rig):
    holder, other = plain_rig(make_rig), plain_rig(make_rig)
    opened = holder.open(None)["api_key"]
    assert respond(other.http, opened).headers[SESSION] == opened
    assert respond(other.http, SECRETS[0]).headers[SESSION] != SECRETS[0]
    assert (len(holder.ledger), len(other.ledger)) == (1, 1)


class Replicas:
    """Gateways that share no journal, as on several machines."""

    def __init__(self, rigs, http):
        self.count, self._rigs, self._http = len(rigs), rigs, http

    async def reach(self, number, *, again):
        return self._http, self._rigs[number].url


@pytest.mark.real
@pytest.mark.parametrize("keys", [{}, {"admin_key": ADMIN_KEY, "app_key": APP_KEY}], ids=["open", "locked"])
async def test_replicas_route_opened_ids_home_and_an_apps_conversations_to_the_first(tmp_path, keys):
    with (
        closing(Rig(tmp_path / "0", None, models.SMOLLM2, **keys)) as first,
        closing(Rig(tmp_path / "1", None, models.SMOLLM2, **keys)) as second,
    ):
        first.say("One.", "Two.")
        second.say("Three.")
        async with forwarding.client(aiohttp.TCPConnector()) as peers:
            placement = Placement(2, GatewayConfig(**keys))
            router = Router(Replicas([first, second], peers), placement, keys.get("admin_key"))
            transport = httpx.ASGITransport(router)
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
                # An app may change its key between two turns.
                began = await respond(http, keys.get("app_key", SECRETS[1]))
                went_on = await respond(http, keys.get("app_key", SECRETS[0]), "Go on.", began)
                assert went_on.headers[SESSION] == began.headers[SESSION]
                admin = {"Authorization": f"Bearer {ADMIN_KEY}"}
                handle = await http.post("/sessions", json={"session_id": SECRETS[1]}, headers=admin)
                assert (await respond(http, handle.json()["api_key"])).headers[SESSION] == SECRETS[1]
        assert (len(first.ledger), len(second.ledger)) == (2, 1)


@pytest.mark.real
@pytest.mark.parametrize("locked", [False, True], ids=["open", "locked"])
def test_workers_route_opened_ids_home_and_spread_an_apps_conversations(tmp_path, locked, capfd):
    key = APP_KEY if locked else SECRETS[1]
    with closing(ScriptedEngine(models.tokenizer(models.SMOLLM2))) as engine:
        engine.say(*[f"Reply {number}." for number in range(99)])
        flags = ["--model", models.SMOLLM2, "--engine", engine.url, "--store", tmp_path, "--workers", 2]
        flags += ["--admin-key", ADMIN_KEY, "--app-key", APP_KEY] if locked else []
        # A new connection each time, so that calls come in through any worker.
        headers = {"Authorization": f"Bearer {ADMIN_KEY}", "Connection": "close"}
        with (
            serving(*flags) as (_, url),
            httpx.Client(base_url=url, headers=headers, timeout=60, verify=NO_CERTIFICATES) as http,
        ):
            questions = [f"Question {number}." for number in range(8)]
            for question in questions:
                began = respond(http, key, question)
                went_on = respond(http, key if locked else SECRETS[0], "Go on.", began)
                assert went_on.headers[SESSION] == began.headers[SESSION] != key
            homes = [slot_of(question, 2) for question in questions]
            assert turns_by_worker(url, headers) == [2 * homes.count(0), 2 * homes.count(1)]
            assert set(homes) == {0, 1}

            if not locked:
                shared = {"Authorization": "Bearer acme-prod"}

                def session_of(user):
                    reply = http.post("/v1/responses", json={"input": user, "user": user}, headers=shared)
                    return reply.raise_for_status().headers[SESSION]

                sessions = [session_of(user) for user in ("ada", "bob")]
                assert http.post("/forget", json={"user": "ada"}).json()["sessions"] == 1
                assert session_of("cy") not in sessions
                assert http.get(f"/sessions/{sessions[1]}").json()["turns"] == 1

            for _ in range(4):
                handle = http.post("/sessions").json()
                began = respond(http, handle["api_key"])
                assert respond(http, handle["api_key"], "More.", began).is_success
                assert http.post(f"/sessions/{handle['session_id']}/finish").json()["turns"] == 2
                assert respond(http, handle["api_key"]).status_code == 410
            for path in ("/metrics", "/images/00", "/ui/api/sessions") if locked else ():
                assert http.get(path, headers={"Authorization": f"Bearer {key}"}).status_code == 401
    assert_nowhere(key, tmp_path, capfd.readouterr().err)
