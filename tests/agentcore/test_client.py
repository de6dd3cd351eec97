"""Signing, retries and stops, against a data plane that answers from a script."""

import asyncio
import json
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from urllib.parse import quote

import boto3
import botocore.auth
import botocore.session
import pytest
from aiohttp import web
from botocore.credentials import Credentials, RefreshableCredentials
from botocore.exceptions import CredentialRetrievalError

import rolltap
from rolltap.agentcore import client as runtime_client
from rolltap.agentcore.aws import AgentCoreEndpoint
from rolltap.agentcore.endpoints import SESSION_HEADER
from rolltap.agentcore.rate_limits import RateLimit, Rates
from tests.support import driving
from tests.support.driving import outcomes

ARN = "arn:aws:bedrock-agentcore:eu-west-1:123456789012:runtime/demo-abc"
SESSION = "2c591a70-8afe-4eab-8240-d2b49d626742"
DONE = ("completed", None, 1)
# The scripted plane runs no agent.
drive = partial(driving.drive, needs_model=False)


@pytest.fixture(autouse=True, scope="module")
def _read_aws_models_once():
    """Each of boto3's sessions would otherwise read its service models again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(botocore.session, "create_loader", cache(botocore.session.create_loader))
        yield


class Sent(Exception):
    pass


@pytest.mark.parametrize("qualifier", [None, "prod"])
async def test_signed_requests_equal_botocores(monkeypatch, qualifier):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-token")
    monkeypatch.setattr(botocore.auth, "get_current_datetime", lambda: datetime(2026, 1, 2, 3, 4, 5))
    endpoint = AgentCoreEndpoint(ARN + (f"/runtime-endpoint/{qualifier}" if qualifier else ""))
    invoke, stop = await endpoint.invocation(SESSION, b'{"a": 1}'), await endpoint.stopping(SESSION)

    def capture(request, **_):
        raise Sent(request)

    client = boto3.Session().client("bedrock-agentcore", "eu-west-1")
    # Raising here keeps the request from being sent anywhere.
    client.meta.events.register("before-send", capture)
    target = {"agentRuntimeArn": ARN, "runtimeSessionId": SESSION} | (
        {"qualifier": qualifier} if qualifier else {}
    )
    content = {"payload": invoke.content, "contentType": "application/json", "accept": "application/json"}
    for ours, call, fields in (
        (invoke, client.invoke_agent_runtime, content),
        (stop, client.stop_runtime_session, json.loads(stop.content)),
    ):
        with pytest.raises(Sent) as caught:
            call(**target, **fields)
        [theirs] = caught.value.args
        assert (str(ours.url), ours.content) == (theirs.url, theirs.body)
        assert ours.headers["authorization"].encode() == theirs.headers["Authorization"]
        assert ours.headers["x-amz-security-token"] == "dummy-token"


async def test_credentials_are_refreshed(monkeypatch):
    def credentials(key, minutes):
        expiry = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()
        return {"access_key": key, "secret_key": "dummy", "token": "dummy", "expiry_time": expiry}

    expiring = RefreshableCredentials.create_from_metadata(
        credentials("OLD", 1), lambda: credentials("NEW", 60), "test"
    )
    monkeypatch.setattr(boto3.Session, "get_credentials", lambda _: expiring)
    request = await AgentCoreEndpoint(ARN).invocation(SESSION, b"{}")
    assert "Credential=NEW/" in request.headers["authorization"]


def test_missing_credentials_and_a_bad_arn_are_named(monkeypatch):
    with pytest.raises(rolltap.RolltapError, match="not an agent runtime's ARN"):
        AgentCoreEndpoint("arn:aws:s3:::bucket")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(rolltap.RolltapError, match="Cannot get AWS credentials"):
        AgentCoreEndpoint(ARN)


class Plane:
    """Each operation takes its next answer from `script`: an error's status, a state, or `hang`."""

    def __init__(self):
        self.script = {"start": [], "get": [], "stop": []}
        self.calls = []

    def times(self, operation):
        return [at for name, _, at in self.calls if name == operation]

    def sessions(self, operation):
        return [session for name, session, _ in self.calls if name == operation]

    async def handle(self, request):
        assert request.raw_path.startswith(f"/runtimes/{quote(ARN, safe='')}/")
        envelope = (await request.json()).get("_agentcore_runtime", {"operation": "stop"})
        operation = envelope["operation"]
        self.calls.append((operation, request.headers[SESSION_HEADER], time.monotonic()))
        default = "in_progress" if operation == "start" else "completed"
        answer = self.script[operation].pop(0) if self.script[operation] else default
        if answer == "hang":
            await asyncio.Event().wait()
        if answer == "garbled":
            return web.Response(text='{"reward": 1, "ans', content_type="application/json")
        if isinstance(answer, int):
            return web.json_response(
                {"message": "scripted"}, status=answer, headers={"x-amzn-ErrorType": f"E{answer}"}
            )
        reply = {"version": 1, "invocation_id": envelope.get("invocation_id"), "status": answer}
        return web.json_response(reply | ({"result": {"reward": 1}} if answer == "completed" else {}))


@pytest.fixture
async def plane(monkeypatch):
    plane, app = Plane(), web.Application()
    app.router.add_post("/{path:.*}", plane.handle)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_AGENTCORE", f"http://127.0.0.1:{runner.addresses[0][1]}")
    monkeypatch.setattr(runtime_client, "FIRST_RETRY_SECONDS", 0.005)
    monkeypatch.setattr(runtime_client, "_SETTLE_SECONDS", 0.05)
    yield plane
    await runner.cleanup()


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        ({"start": [429, 424, 402, 409, 500], "get": [429, 424, 500], "stop": [429, 409, 404]}, DONE),
        ({"start": [424] * 5}, ("excluded", "runtime_client_error", None)),
        ({"get": ["not_found"]}, ("excluded", "session_lost", None)),
        ({"get": ["interrupted"]}, ("excluded", "session_lost", None)),
        ({"start": ["garbled"]}, ("excluded", "protocol_error", None)),
        ({"start": ["hang"]}, ("excluded", "never_started", None)),
        ({"get": ["hang"]}, ("failed", "timeout", 0)),
    ],
)
async def test_errors_are_retried_by_the_table_and_the_session_is_always_stopped(rig, plane, script, outcome):
    runs = 2 if outcome[0] == "excluded" else 1
    plane.script |= {operation: answers * runs for operation, answers in script.items()}
    [rollout] = await drive(rig, ARN, timeout=1 if ["hang"] in script.values() else 60)
    assert outcomes([rollout]) == [outcome]
    assert not any(plane.script.values())
    assert set(plane.sessions("stop")) == set(plane.sessions("start")) >= {rollout.session_id}
    assert (len(set(plane.sessions("start"))), plane.calls[-1][0]) == (runs, "stop")


@pytest.mark.parametrize(("status", "words"), [(403, "credentials"), (404, "Check the ARN"), (400, "E400")])
async def test_a_refusal_stops_the_run_at_once(rig, plane, status, words):
    plane.script["start"] = [status] * 30
    with pytest.raises(rolltap.RolltapError, match=words):
        await drive(rig, ARN, [{}] * 30, rates=Rates(start=5))
    assert len(plane.times("start")) < 10
    assert {row["status"] for row in rig.shard_rows()} == {"excluded"}


async def test_starts_polls_and_stops_have_their_own_rates(rig, plane):
    for operation, rates in (
        ("start", Rates(start=10)),
        ("get", Rates(1000, poll=10)),
        ("stop", Rates(1000, stop=10)),
    ):
        plane.calls.clear()
        began = time.monotonic()
        assert outcomes(await drive(rig, ARN, [{}] * 6, rates=rates)) == [DONE] * 6
        assert all(at - began >= 0.099 * index for index, at in enumerate(plane.times(operation)))


async def test_calls_that_a_busy_loop_held_up_do_not_go_in_a_burst():
    limit = RateLimit(100)
    calls = [asyncio.create_task(limit.wait()) for _ in range(30)]
    await asyncio.sleep(0)
    held_up = sum(not call.done() for call in calls)
    time.sleep(0.3)  # noqa: ASYNC251
    resumed = time.monotonic()
    await asyncio.gather(*calls)
    assert time.monotonic() - resumed >= (held_up - 5) / 100


async def test_agents_and_sandboxes_share_the_start_rate(plane):
    clients = [runtime_client.RuntimeClient(AgentCoreEndpoint(ARN), Rates(start=10)) for _ in range(2)]
    began = time.monotonic()
    await asyncio.gather(*(one.start(SESSION, runtime_client.envelope("start", "a")) for one in clients * 3))
    for client in clients:
        await client.aclose()
    assert max(plane.times("start")) - began >= 0.499


async def test_a_failed_renewal_of_credentials_is_tried_again(rig, plane, monkeypatch):
    failures = [False, True, True, False, True]

    class Flaky(Credentials):
        def get_frozen_credentials(self):
            if failures and failures.pop(0):
                raise CredentialRetrievalError(provider="sso", error_msg="timed out")
            return super().get_frozen_credentials()

    monkeypatch.setattr(boto3.Session, "get_credentials", lambda _: Flaky("dummy", "dummy"))
    assert outcomes(await drive(rig, ARN)) == [DONE]
    assert (failures, plane.calls[-1][0]) == ([], "stop")


@pytest.mark.parametrize("status", [424, 504])
async def test_a_plain_app_that_agentcore_cuts_off_is_excluded_and_not_started_again_in_its_session(
    rig, plane, monkeypatch, status
):
    monkeypatch.setattr(AgentCoreEndpoint, "request_limit", 0)
    plane.script["start"] = [status] * 2
    assert outcomes(await drive(rig, ARN)) == [("excluded", "request_limit", None)]
    assert len(plane.times("start")) == len(set(plane.sessions("start"))) == 2


async def test_a_cancelled_run_stops_what_it_started(rig, plane):
    plane.script["get"] = ["in_progress"] * 1000
    run = asyncio.create_task(drive(rig, ARN, [{}] * 20, concurrency=5))
    while len(plane.times("get")) < 5:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    run.cancel()
    with suppress(asyncio.CancelledError):
        await run
    assert set(plane.sessions("stop")) == set(plane.sessions("start"))
    assert [(row["status"], row["cause"]) for row in rig.shard_rows()] == [("excluded", "interrupted")] * 5
