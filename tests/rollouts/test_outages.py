"""No rollout that an outage ended is scored, whether its agent raises, hides the error or exits."""

import asyncio
import json
import shlex
import shutil
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import httpx
import openai
import pytest
import requests

import rolltap
from rolltap.errors import AgentFailure, TooManyExclusions
from rolltap.rewards import chat_client
from rolltap.rollouts.agents import policy_calls
from rolltap.rollouts.agents.simulated_user import END_MARKER
from rolltap.rollouts.agents.tools import mcp_servers
from rolltap.rollouts.supervisor import Supervisor
from rolltap.sessions import lost_time
from tests.support import evals
from tests.support.processes import nowhere
from tests.support.provider import Raw, provider, refusal
from tests.support.rig import user, wait_until
from tests.support.scripted import Say
from tests.support.tool_use import call, notes_at_url, play, playing, relay, turn_of, with_servers

TASKS = [{"id": "a", "prompt": "fine", "answer": 42}, {"id": "b", "prompt": "unlucky", "answer": 42}]
PROGRAM = """
import json, os, sys, urllib.request
body = {"model": "m", "messages": [{"role": "user", "content": json.load(sys.stdin)["prompt"]}]}
reply = urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json.dumps(body).encode())
print(json.load(reply)["choices"][0]["message"]["content"])
"""
EVENTS = {"Content-Type": "text/event-stream"}
CHUNK = b'data: {"id": "c", "choices": [{"index": 0, "delta": {"content": "4"}}]}\n\n'
LAST_CHUNK = CHUNK.replace(b'"4"}', b'"42"}, "finish_reason": "stop"')
STREAM_ENDINGS = [b"", b'data: {"error": {"code": 503, "message": "Overloaded"}}\n\n']
BROKE_OFF = {"choices": [{"message": {"role": "assistant", "content": None}, "finish_reason": "error"}]}
PROVIDER_OUTAGES = {
    "429": refusal(429),
    "500": refusal(500),
    "503": refusal(503),
    "529": refusal(529, type="overloaded_error"),
    "an error inside a 200": Raw(200, {"error": {"code": 502, "message": "Upstream error"}}),
    "a reply that broke off": Raw(200, BROKE_OFF),
    "no reply": Raw(200, {"choices": []}),
    "an aborted reply": Raw(200, {"choices": [{"message": {"content": "4"}, "finish_reason": "abort"}]}),
    "a proxy's page": Raw(200, b"<html>Bad gateway</html>"),
    "a dropped connection": Raw(200, None),
}
PROVIDER_REFUSALS = {
    "a wrong key": refusal(401),
    "an empty account": refusal(402),
    "an empty account at OpenAI": refusal(429, "You exceeded your quota.", code="insufficient_quota"),
    "an empty account at Anthropic": refusal(400, "Your credit balance is too low."),
    "no access": refusal(403),
    "an unknown model": refusal(404),
    "a refused parameter": refusal(400, "Unsupported value.", param="temperature"),
}


def ask(config, text, **options):
    with httpx.Client(verify=False) as http:
        response = http.post(f"{config.base_url}/chat/completions", json={"messages": [user(text)]} | options)
    return response.raise_for_status()


def raising(task, config):
    return ask(config, task["prompt"]).json()["choices"][0]["message"]["content"]


def hiding(task, config):
    try:
        return raising(task, config)
    except (httpx.HTTPError, KeyError):
        return "I do not know."


def streaming(task, config):
    return "42" if "42" in ask(config, task["prompt"], stream=True).text else "I do not know."


HOSTS = {
    "built-in": [],
    "raising": ["--agent", f"{__name__}:raising"],
    "hiding": ["--agent", f"{__name__}:hiding"],
    "program": ["--agent-command", shlex.join([sys.executable, "-S", "-c", PROGRAM])],
}


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(policy_calls, "_FIRST_DELAY", 0)
    monkeypatch.setattr(chat_client, "_FIRST_DELAY", 0)
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up")


def failing_for_the_unlucky(failure, reply="42"):
    return provider(lambda body: failure if "unlucky" in json.dumps(body) else reply)


def assert_only_the_lucky_is_scored(done, cause):
    assert done.outcomes == [("completed", None, 1), ("excluded", cause, None)]
    assert {(row["task_id"], row["status"]) for row in done.rows} == {("a", "completed"), ("b", "excluded")}
    assert (done.report["mean_reward"], done.report["mean_reward_with_exclusions"]) == (1, 0.5)
    assert isinstance(done.error, TooManyExclusions)


def with_each_outage(kinds):
    """Pair each kind with each outage. In the quick tier, each outage meets one kind, and they take turns."""
    return [
        pytest.param(kind, outage, marks=() if turn % len(kinds) == index else pytest.mark.real)
        for turn, outage in enumerate(PROVIDER_OUTAGES)
        for index, kind in enumerate(kinds)
    ]


@pytest.mark.parametrize(("host", "outage"), with_each_outage(HOSTS))
def test_a_providers_outage(host, outage):
    with failing_for_the_unlucky(PROVIDER_OUTAGES[outage]) as served:
        done = evals.evaluate(TASKS, *evals.on_provider(served), *HOSTS[host])
    assert_only_the_lucky_is_scored(done, "model_unavailable")
    assert done.report["retried"] == 1


@pytest.mark.parametrize("ending", STREAM_ENDINGS)
def test_a_providers_stream_that_breaks_off(ending):
    with failing_for_the_unlucky(Raw(200, CHUNK + ending, EVENTS), Raw(200, LAST_CHUNK, EVENTS)) as served:
        done = evals.evaluate(TASKS, *evals.on_provider(served), "--agent", f"{__name__}:streaming")
    assert_only_the_lucky_is_scored(done, "model_unavailable")


@pytest.mark.parametrize(
    ("host", "refused"), [*zip([*HOSTS] * 2, PROVIDER_REFUSALS, strict=False), ("hiding", "a wrong key")]
)
def test_a_providers_refusal_stops_the_run_which_then_resumes(host, refused):
    with failing_for_the_unlucky(PROVIDER_REFUSALS[refused]) as served:
        done = evals.evaluate(TASKS, *evals.on_provider(served), *HOSTS[host])
        assert done.outcomes == [("completed", None, 1), ("excluded", "provider_refused", None)]
        assert "The same command then resumes" in str(done.error)
        served.reply = lambda body: "42"
        served.requests.clear()
        done = evals.evaluate(TASKS, *evals.on_provider(served), *HOSTS[host])
    assert (done.error, done.report["mean_reward"], len(served.requests)) == (None, 1, 1)


@pytest.mark.parametrize("host", HOSTS)
def test_an_engines_outage(rig, host):
    rig.say("42", *[Say("42", tamper=dict.clear)] * 10)
    assert_only_the_lucky_is_scored(
        evals.evaluate(TASKS, *evals.on_engine(rig), *HOSTS[host]), "engine_error"
    )


def test_an_outage_that_passes_costs_nothing(rig):
    rig.say("42", Say("42", tamper=dict.clear), "42")
    done = evals.evaluate(TASKS, *evals.on_engine(rig), *HOSTS["raising"])
    assert (done.error, done.report["mean_reward"], done.report["retried"]) == (None, 1, 1)
    assert [row["status"] for row in done.rows] == ["completed", "excluded", "completed"]


def with_a_patient_client(task, config):
    answer = raising(task, config)
    with openai.OpenAI(base_url=task["user"]) as client:
        client.chat.completions.create(model="user", messages=[user(task["prompt"])])
    return answer


@pytest.mark.real
@pytest.mark.parametrize("backend", ["engine", "provider", "another model"])
def test_an_outage_that_an_agent_waited_out_excuses_its_timeout(rig, monkeypatch, backend):
    within_deadline = Supervisor._within_deadline

    async def run_out_of_time(self, work, job):
        await within_deadline(self, work, job)
        raise AgentFailure("timeout", "The agent did not finish.")

    monkeypatch.setattr(Supervisor, "_within_deadline", run_out_of_time)
    # Here any loss counts, however short.
    monkeypatch.setattr(lost_time, "MIN_STALL_SECONDS", 0)
    monkeypatch.setattr(lost_time, "EXCUSING_SHARE", 0)
    monkeypatch.setattr(lost_time.LostTime, "note_wait", lambda self, wait: None)
    busy = refusal(429, headers={"Retry-After-Ms": "1"})
    replies = iter(["42", *[busy, "42"] * 2])
    with provider(lambda body: next(replies)) as served:
        if backend == "another model":
            rig.say(*["42"] * 3)
            flags = [*evals.on_engine(rig), "--agent", f"{__name__}:with_a_patient_client"]
        else:
            rig.say("42", *[Say("42", tamper=dict.clear), "42"] * 2)
            flags = evals.on_engine(rig) if backend == "engine" else evals.on_provider(served)
        done = evals.evaluate([task | {"user": served.url} for task in TASKS], *flags)
    cause = "engine_error" if backend == "engine" else "model_unavailable"
    assert done.outcomes == [("failed", "timeout", 0), ("excluded", cause, None)]


def test_a_small_share_of_exclusions_is_reported_and_passes():
    tasks = [*(TASKS[0] | {"id": f"a{number}"} for number in range(19)), TASKS[1]]
    with failing_for_the_unlucky(503) as served:
        done = evals.evaluate(tasks, *evals.on_provider(served))
    assert (done.error, done.report["excluded"], done.report["mean_reward_with_exclusions"]) == (
        None,
        1,
        0.95,
    )


VERDICT = json.dumps({"verdicts": [{"name": "right", "reason": "", "verdict": "yes"}]})
SCORES = json.dumps({"scores": [{"id": 1, "reason": "", "score": 1}]})
JUDGEMENTS = {"rubric": VERDICT, "ranking": SCORES}


def judged(kind, judge):
    Path("rubric.toml").write_text('[[criteria]]\nname = "right"\ntext = "Is it right?"')
    with provider(lambda body: "42") as served:
        flags = [
            "--evaluator",
            kind,
            "--rubric",
            "rubric.toml",
            "--judge-url",
            judge.url,
            "--judge-model",
            "j",
        ]
        return evals.evaluate(TASKS, *evals.on_provider(served), *flags)


@pytest.mark.parametrize(("kind", "outage"), with_each_outage(JUDGEMENTS))
def test_a_judges_outage(kind, outage):
    with failing_for_the_unlucky(PROVIDER_OUTAGES[outage], JUDGEMENTS[kind]) as judge:
        done = judged(kind, judge)
    assert done.outcomes == [("completed", None, 1), ("excluded", "judge_unavailable", None)]
    assert [row["reward"] for row in done.rows] == [1, None]
    assert isinstance(done.error, TooManyExclusions)


@pytest.mark.parametrize("status", [401, 402, 404])
def test_a_judges_refusal_stops_the_run(status):
    with failing_for_the_unlucky(status, VERDICT) as judge:
        done = judged("rubric", judge)
    assert "Check --judge-url" in str(done.error)
    assert [row["reward"] for row in done.rows] == [1, None]


def test_a_judge_waits_as_it_is_told_and_gets_only_what_it_takes(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    async def sleep(seconds):
        clock.now += seconds

    def reply(body):
        if clock.now < 200:
            return refusal(429, headers={"Retry-After": "20"})
        return refusal(400, "Only 1 is supported.", param="temperature") if "temperature" in body else VERDICT

    monkeypatch.setattr(chat_client, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(chat_client, "asyncio", SimpleNamespace(sleep=sleep))
    with provider(reply) as judge:
        assert judged("rubric", judge).report["mean_reward"] == 1
    assert (clock.now, [body.get("temperature") for body in judge.requests]) == (200, [0] * 11 + [None] * 2)
    assert all("response_format" in body for body in judge.requests)


def with_a_database(task, config):
    answer = raising(task, config)
    if task["id"] == "b":
        raise ExceptionGroup(
            "unhandled errors in a TaskGroup", [rolltap.Unavailable("The database is down.")]
        )
    return answer


def with_a_user_elsewhere(task, config):
    answer = raising(task, config)
    with openai.OpenAI(base_url=task["user"], max_retries=0) as client:
        client.chat.completions.create(model="user", messages=[user(task["prompt"])])
    return answer


def with_a_user_of_the_same_client(task):
    with openai.OpenAI(max_retries=0) as client:
        answer = client.chat.completions.create(model="policy", messages=[user("Hello.")])
        try:
            client.chat.completions.create(model="user", messages=[user(task["prompt"])])
        except openai.APIError:
            return "The user has left."
    return answer.choices[0].message.content


REPORTS = """
if "unlucky" in json.dumps(body):
    os.write(int(os.environ["ROLLTAP_RESULT_FD"]), b'{"status": "excluded", "cause": "unavailable"}')
    sys.exit(1)
"""
HIDES = """
body["model"] = "user"
try:
    urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json.dumps(body).encode())
except OSError:
    print("The user has left.")
"""


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--agent", f"{__name__}:with_a_database"], "unavailable"),
        (["--agent", f"{__name__}:with_a_user_elsewhere"], "unavailable"),
        (
            ["--agent", f"{__name__}:with_a_user_of_the_same_client", "--policy-name", "policy"],
            "model_unavailable",
        ),
        (["--agent-command", shlex.join([sys.executable, "-S", "-c", PROGRAM + REPORTS])], "unavailable"),
        (
            [
                "--agent-command",
                shlex.join([sys.executable, "-S", "-c", PROGRAM + HIDES]),
                "--policy-name",
                "m",
            ],
            "model_unavailable",
        ),
    ],
    ids=["raised", "a user elsewhere", "a hidden user", "a program's report", "a program's hidden user"],
)
def test_an_environments_outage(rig, monkeypatch, flags, cause):
    rig.say(*["42"] * 3)
    with failing_for_the_unlucky(503) as users:
        monkeypatch.setenv("OPENAI_BASE_URL", users.url)
        done = evals.evaluate([task | {"user": users.url} for task in TASKS], *evals.on_engine(rig), *flags)
    assert_only_the_lucky_is_scored(done, cause)


def default_answer(task):
    with openai.OpenAI(max_retries=0) as client:
        reply = client.chat.completions.create(model="policy", messages=[user(task["prompt"])])
    return reply.choices[0].message.content


async def hides_a_streaming_user(task):
    answer = await asyncio.to_thread(default_answer, task)
    async with openai.AsyncOpenAI(base_url=task["user"], max_retries=0) as client:
        with suppress(openai.APIError):
            stream = await client.chat.completions.create(
                model="user", messages=[user(task["prompt"])], stream=True
            )
            async for _ in stream:
                pass
    return answer


def hides_a_user_that_it_streams_in_a_thread(task):
    body = {"model": "user", "messages": [user(task["prompt"])], "stream": True}
    answer = default_answer(task)
    with httpx.stream("POST", f"{task['user']}/chat/completions", json=body, verify=False) as response:
        list(response.iter_lines())
    return answer


@pytest.mark.parametrize("agent", ["hides_a_streaming_user", "hides_a_user_that_it_streams_in_a_thread"])
@pytest.mark.parametrize("ending", STREAM_ENDINGS)
def test_an_outage_inside_another_models_stream(rig, agent, ending):
    rig.say(*["42"] * 3)
    with failing_for_the_unlucky(Raw(200, CHUNK + ending, EVENTS), Raw(200, LAST_CHUNK, EVENTS)) as users:
        tasks = [task | {"user": users.url} for task in TASKS]
        done = evals.evaluate(tasks, *evals.on_engine(rig), "--agent", f"{__name__}:{agent}")
    assert_only_the_lucky_is_scored(done, "model_unavailable")


def hides_a_judge(task, config):
    with openai.OpenAI(base_url=task["judge"], max_retries=0) as client, suppress(openai.APIError):
        client.chat.completions.create(model="judge", messages=[user(task["prompt"])])
    return raising(task, config)


async def hides_a_judge_in_a_pool(task, config):
    body = {"model": "judge", "messages": [user(task["prompt"])]}
    await asyncio.to_thread(httpx.post, f"{task['judge']}/chat/completions", json=body, verify=False)
    return await asyncio.to_thread(raising, task, config)


@pytest.mark.real
@pytest.mark.parametrize("agent", ["hides_a_judge", "hides_a_judge_in_a_pool"])
def test_a_function_with_a_config_hides_no_other_models_outage(rig, monkeypatch, agent):
    rig.say(*["42"] * 3)
    with failing_for_the_unlucky(503) as judges:
        # An unchanged client's calls to this address would be captured.
        monkeypatch.setenv("OPENAI_BASE_URL", judges.url)
        tasks = [task | {"judge": judges.url} for task in TASKS]
        done = evals.evaluate(tasks, *evals.on_engine(rig), "--agent", f"{__name__}:{agent}")
    assert_only_the_lucky_is_scored(done, "model_unavailable")
    assert len(rig.ledger) == 3


async def hides_a_judge_of_another_library(task, config):
    url, body = f"{task['judge']}/chat/completions", {"model": "judge", "messages": [user(task["prompt"])]}
    if task["library"] == "aiohttp":
        async with aiohttp.ClientSession() as http, http.post(url, json=body):
            pass
    elif task["library"] == "requests":
        await asyncio.to_thread(requests.post, url, json=body)
    else:
        with suppress(OSError):
            (await asyncio.to_thread(urllib.request.urlopen, url, json.dumps(body).encode())).close()
    return await asyncio.to_thread(raising, task, config)


@pytest.mark.real
@pytest.mark.parametrize("library", ["requests", "aiohttp", "urllib"])
def test_another_library_hides_no_other_models_outage(rig, library):
    rig.say(*["42"] * 3)
    with failing_for_the_unlucky(503) as judges:
        tasks = [task | {"judge": judges.url, "library": library} for task in TASKS]
        agent = f"{__name__}:hides_a_judge_of_another_library"
        done = evals.evaluate(tasks, *evals.on_engine(rig), "--agent", agent)
    assert_only_the_lucky_is_scored(done, "model_unavailable")


def posts_where_it_is_told(task, config):
    path = json.loads(raising(task, config))
    url = task["site"] + path
    return str(httpx.post(url, json={"messages": [user("unlucky")]}, verify=False).status_code)


@pytest.mark.real
@pytest.mark.parametrize("path", ['"/messages"', '"/chat/completions"', r'"/chat\/\u0063ompletions"'])
def test_a_tools_http_error_is_no_outage(rig, path):
    rig.say(path)
    with failing_for_the_unlucky(503) as site:
        task = {"prompt": "go", "answer": 503, "site": site.url}
        done = evals.evaluate([task], *evals.on_engine(rig), "--agent", f"{__name__}:posts_where_it_is_told")
    assert done.outcomes == [("completed", None, 1)]


def goes_on_under_another_label(task, config):
    def call(label, text):
        url, body = f"{config.base_url}/chat/completions", {"messages": [user(text)]}
        return httpx.post(url, json=body, headers={"x-rolltap-label": label}, verify=False)

    call(task["fails"], task["prompt"])
    call(task["works"], "Go on.")
    return "42"


@pytest.mark.parametrize(("fails", "works"), [("user", "main"), ("main", "judge"), ("solver", "main")])
@pytest.mark.parametrize("backend", ["engine", "provider"])
def test_a_success_under_another_label_hides_no_outage(rig, backend, fails, works):
    rig.say("42", "42", *[Say("42", tamper=dict.clear), "42"] * 2)
    tasks = [task | {"fails": fails, "works": works} for task in TASKS]
    with failing_for_the_unlucky(503) as served:
        flags = evals.on_engine(rig) if backend == "engine" else evals.on_provider(served)
        done = evals.evaluate(tasks, *flags, "--agent", f"{__name__}:goes_on_under_another_label")
    assert_only_the_lucky_is_scored(done, "engine_error" if backend == "engine" else "model_unavailable")


def test_an_exception_group_is_reported_by_its_members(rig):
    rig.say(*["42"] * 3)
    done = evals.evaluate(TASKS, *evals.on_engine(rig), "--agent", f"{__name__}:with_a_database")
    assert "The database is down." in done.rollouts[1].error


down = []


def says_that_it_is_down(task, result):
    if task["id"] == "b":
        raise rolltap.Unavailable("The database is down.")
    return 1


def goes_down_for_all(task, result):
    """It raises no error of Rolltap's, but from the second task on it fails for every result."""
    down.append(task["id"])
    if "b" in down:
        raise OSError("The database is down.")
    return 1


@pytest.mark.parametrize("name", ["says_that_it_is_down", "goes_down_for_all"])
def test_an_evaluators_outage(rig, name):
    down.clear()
    rig.say("42", "42")
    done = evals.evaluate(TASKS, *evals.on_engine(rig), "--evaluator", f"{__name__}:{name}")
    assert_only_the_lucky_is_scored(done, "evaluator_unavailable")


async def with_a_sandbox_that_it_can_do_without(task, config):
    answer = await asyncio.to_thread(raising, task, config)
    if task["id"] == "b":
        with pytest.raises(rolltap.RolltapError):
            await config.sandbox.run(["true"])
        return "I could not work it out."
    return answer


def test_a_sandboxs_outage(rig, monkeypatch):
    monkeypatch.setattr("rolltap.agentcore.client.FIRST_RETRY_SECONDS", 0.001)
    rig.say(*["42"] * 3)
    with provider(lambda body: 503) as sandboxes:
        flags = ["--agent", f"{__name__}:with_a_sandbox_that_it_can_do_without", "--sandbox", sandboxes.url]
        done = evals.evaluate(TASKS, *evals.on_engine(rig), *flags)
    assert_only_the_lucky_is_scored(done, "sandbox_unavailable")


def writes_a_file(task, config):
    answer = raising(task, config)
    if task["id"] == "b":
        Path("/dev/full").write_text(answer)
    return answer


@pytest.mark.parametrize(
    "flags",
    [
        ["--agent", f"{__name__}:writes_a_file"],
        [
            "--agent-command",
            shlex.join([sys.executable, "-S", "-c", PROGRAM + "sys.exit('unlucky' in str(body))"]),
        ],
    ],
    ids=["function", "program"],
)
def test_a_full_disk_under_the_agent(rig, monkeypatch, flags):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=0))
    rig.say(*["42"] * 3)
    assert_only_the_lucky_is_scored(evals.evaluate(TASKS, *evals.on_engine(rig), *flags), "disk_full")


FILLS_ITS_FOLDER = """
import time
open(os.environ["TMPDIR"] + "/filler", "w").close()
open("folder", "w").write(os.environ["TMPDIR"])
time.sleep(600)
"""


@pytest.mark.real
def test_a_policy_that_fills_the_disk_has_failed(rig, monkeypatch):
    def is_filled():
        return Path("folder").exists() and Path(Path("folder").read_text(), "filler").exists()

    async def time_out(self, work, job):
        running = asyncio.create_task(work(job))
        await asyncio.to_thread(wait_until, is_filled)
        running.cancel()
        raise AgentFailure("timeout", "Too late.")

    monkeypatch.setattr(Supervisor, "_within_deadline", time_out)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0 if is_filled() else 1 << 30))
    rig.say("42")
    command = shlex.join([sys.executable, "-S", "-c", PROGRAM + FILLS_ITS_FOLDER])
    done = evals.evaluate(TASKS[:1], *evals.on_engine(rig), "--agent-command", command)
    assert done.outcomes == [("failed", "timeout", 0)]


class Database:
    def __init__(self, task):
        self.is_down = task["id"] == "b"

    def look_up(self):
        if self.is_down:
            raise rolltap.Unavailable("The database is down.")


class DatabaseThatDoesNotOpen(Database):
    def __init__(self, task):
        super().__init__(task)
        if self.is_down:
            raise OSError("The database is down.")


@pytest.mark.real
@pytest.mark.parametrize(
    ("tools", "cause"), [("Database", "unavailable"), ("DatabaseThatDoesNotOpen", "tools_unavailable")]
)
def test_a_python_tools_outage(tools, cause):
    done, _ = play([call("look_up"), "42"], TASKS, "--tools", f"{__name__}:{tools}")
    assert_only_the_lucky_is_scored(done, cause)


@pytest.mark.real
def test_a_providers_outage_between_tool_calls():
    def reply(body):
        return (503 if "unlucky" in json.dumps(body) else "42") if turn_of(body) else call("gone")

    with provider(reply) as served:
        done = evals.evaluate(TASKS, *evals.on_provider(served), "--tools", f"{__name__}:Database")
    assert_only_the_lucky_is_scored(done, "model_unavailable")


@pytest.mark.real
def test_an_mcp_server_that_ends_and_does_not_start_again():
    with provider(
        lambda body: call("act", how="outage") if "unlucky" in json.dumps(body) else "42"
    ) as served:
        done = evals.evaluate(TASKS, *evals.on_provider(served), *with_servers())
    assert_only_the_lucky_is_scored(done, "tools_unavailable")
    assert "The database is down." in done.rollouts[1].error


@pytest.fixture(scope="module")
def notes_url(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("notes"))
        with notes_at_url() as url:
            yield url


def through_a_shared_server(url, fault):
    def noting_the_prompt(body):
        return "42" if turn_of(body) else call("note", text=body["messages"][0]["content"])

    with relay(url, fault) as shared, provider(noting_the_prompt) as served:
        return evals.evaluate(TASKS, *evals.on_provider(served), *with_servers(notes={"url": shared.url}))


@pytest.mark.real
@pytest.mark.parametrize("outage", ["429", "500", "503", "a dropped connection"])
def test_a_shared_mcp_server_that_goes_down(notes_url, monkeypatch, outage):
    monkeypatch.setattr(mcp_servers, "RESTART_SECONDS", 0)
    seen = []

    def fault(body):
        seen.append("unlucky" in json.dumps(body))
        return any(seen) and PROVIDER_OUTAGES[outage]

    assert_only_the_lucky_is_scored(through_a_shared_server(notes_url, fault), "tools_unavailable")


@pytest.mark.real
@pytest.mark.parametrize("outage", ["500", "a dropped connection"])
def test_a_shared_mcp_server_is_the_policys_fault_only_if_its_calls_break_it_again(notes_url, outage):
    for times, outcome in ((1, ("completed", None, 1)), (2, ("failed", "tool_broken", 0))):
        faults = iter([PROVIDER_OUTAGES[outage]] * times)
        done = through_a_shared_server(notes_url, lambda body: "unlucky" in str(body) and next(faults, None))  # noqa: B023
        assert (done.outcomes[1], done.report["retried"]) == (outcome, times == 1)


def with_a_simulated_user(failure):
    tasks = [task | {"scenario": "You want a number."} for task in TASKS]
    with failing_for_the_unlucky(failure, END_MARKER) as users, playing(["42"]) as served:
        return evals.evaluate(tasks, *evals.on_provider(served), "--user-model", "u", "--user-url", users.url)


@pytest.mark.real
@pytest.mark.parametrize("outage", PROVIDER_OUTAGES)
def test_a_simulated_users_outage(outage):
    assert_only_the_lucky_is_scored(with_a_simulated_user(PROVIDER_OUTAGES[outage]), "user_unavailable")


@pytest.mark.real
def test_a_simulated_users_empty_account_stops_the_run():
    replies = iter([END_MARKER] * 2)
    tasks = [task | {"scenario": "You want a number."} for task in TASKS]
    with provider(lambda body: next(replies, 402)) as users:
        done, _ = play(["42"], tasks, "--user-model", "u", "--user-url", users.url)
    assert "Check --user-url" in str(done.error)
    assert [row["reward"] for row in done.rows] == [1, None]


@pytest.mark.real
@pytest.mark.parametrize("flags", [[], ["--sandbox", "local"]])
def test_a_models_command_cannot_exclude_its_graded_rollout(flags):
    inherits = """os.system('printf \\'{"sta%s":"excl%s"}\\' tus uded >&7')"""
    command = shlex.join([sys.executable, "-S", "-c", PROGRAM + inherits])
    with provider(lambda body: "41") as served:
        done = evals.evaluate(TASKS[:1], *evals.on_provider(served), "--agent-command", command, *flags)
    assert ("close descriptor 7" in str(done.error)) == (not flags)
    assert done.outcomes == [("excluded", "agent_excluded" if flags else "interrupted", None)]


@pytest.mark.real
@pytest.mark.parametrize("through_proxy", [False, True])
def test_no_password_of_a_providers_address_is_stored(monkeypatch, through_proxy):
    down = nowhere().removeprefix("http://")
    url = f"http://me:hunter2@{down}/v1"
    if through_proxy:
        monkeypatch.setenv("http_proxy", f"http://me:a/hunter2@{down}")
        url = "http://provider.invalid/v1"
    done = evals.evaluate(TASKS[:1], "--model", "policy", "--base-url", url)
    assert done.outcomes == [("excluded", "provider_refused" if through_proxy else "model_unavailable", None)]
    assert "hunter2" not in str(done.error)
    assert not [path for path in Path().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.real
def test_a_providers_odd_headers_do_not_cost_its_reply():
    reply = {"choices": [{"message": {"role": "assistant", "content": "42"}, "finish_reason": "stop"}]}
    with provider(lambda body: Raw(200, reply, {"X-Region": "Zürich", "X-Trace": "x" * 20_000})) as served:
        assert evals.evaluate(TASKS[:1], *evals.on_provider(served)).outcomes == [("completed", None, 1)]


@pytest.mark.real
@pytest.mark.parametrize(
    ("answer", "outcome", "runs"),
    [
        (refusal(503), ("excluded", "throttled", None), 2),
        (Raw(200, b"[" * 5000 + b"]" * 5000), ("failed", "agent_error", 0), 1),
        (Raw(200, b"9" * 5000), ("failed", "agent_error", 0), 1),
    ],
    ids=["503", "deep", "long number"],
)
def test_a_plain_app_that_has_called_the_model_runs_once_in_a_session(answer, outcome, runs):
    def handle(payload):
        ask(SimpleNamespace(**payload["_config"]), "go")
        return answer

    with provider(lambda body: "42") as served, provider(handle) as app:
        done = evals.evaluate(TASKS[:1], *evals.on_provider(served), "--agent", app.url)
    assert (done.outcomes, len(app.requests)) == ([outcome], runs)
