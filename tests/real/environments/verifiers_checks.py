"""Checks beside the real verifiers, in a network namespace. tests/real/test_verifiers.py starts them."""

import json
import os
import shutil
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import rolltap
from rolltap.config import DriverConfig, UserConfig
from rolltap.errors import SetupError, TooManyExclusions
from rolltap.rollouts import scoring
from rolltap.rollouts.agents.base import Job
from rolltap.rollouts.agents.verifiers import plan
from rolltap.tasks.loading import load_tasks, training_tasks
from rolltap.tasks.verifiers import spec_of
from rolltap_trainers.shim import Shim, task_of
from tests.rollouts.test_outages import PROVIDER_OUTAGES
from tests.support import cheats, evals, models
from tests.support.commands import invoke, invoke_failing
from tests.support.provider import provider, refusal
from tests.support.rig import Rig
from tests.support.scripted import judge
from tests.support.tool_use import written_call

TASKSETS = ("riddles", "workshop", "library")


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    for name in TASKSETS:
        shutil.copy(Path(__file__).with_name(f"{name}.py"), tmp_path)
        sys.modules.pop(name, None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path != str(Path(__file__).parent)])
    monkeypatch.setattr(scoring, "RETRY_SECONDS", 0)
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    yield
    marked = [child for child in psutil.Process().children(recursive=True) if child.status() != "zombie"]
    assert not [child.cmdline() for child in marked if "VF_RUN_ID" in child.environ()]


@pytest.fixture
def rig(tmp_path):
    with closing(Rig(tmp_path / "store", Path(os.environ["CHAT_TEMPLATE"]))) as rig:
        yield rig


def evaluate(source, *flags):
    output, error = invoke_failing("eval", source, *flags)
    print(output, error)
    done = evals.Evaluated(None, error, *evals.left_in_store())
    done.rollouts.sort(key=lambda rollout: int(rollout.task_id))
    return done


def streamed(text):
    """The harness asks for a stream."""
    choice = {"index": 0, "delta": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "m", "choices": [choice]}
    body = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode()
    return refusal(200)._replace(body=body, headers={"Content-Type": "text/event-stream"})


def answering(replies, on_reply=lambda reply: None):
    """Serve a policy that gives each riddle its reply."""

    def reply(body):
        chosen = replies[int(body["messages"][-1]["content"].removeprefix("Riddle "))]
        on_reply(chosen)
        return streamed(chosen) if isinstance(chosen, str) and body.get("stream") else chosen

    return provider(reply)


def test_a_simulated_user_is_another_model_and_the_policys_rows_are_exact(rig, monkeypatch):
    def user(body):
        text = "###DONE###" if "42" in json.dumps(body["messages"]) else "What is the number?"
        return streamed(text) if body.get("stream") else text

    monkeypatch.setenv("USER_TOKEN", "made-up-too")
    rig.say("41", "42")
    with provider(user) as served:
        flags = ["--user-model", "other", "--user-url", served.url, "--user-key-env", "USER_TOKEN"]
        done = evaluate("verifiers:riddles:id=user-sim", *evals.on_engine(rig), *flags)
    assert done.outcomes == [("completed", None, 1)]
    assert set(served.keys) == {"Bearer made-up-too"}
    invoke("verify", "rolltap-store")
    judge(done.rows, rig.ledger)
    assert len(rig.ledger) == 2 and "Riddle" not in rig.tokenizer.decode(done.rows[-1]["token_ids"])


def test_two_roles_share_tools_and_each_gets_its_own_reward(rig):
    rig.say(written_call("catalogue_look_up", key="number"), "42", "41")
    done = evaluate("verifiers:library", *evals.on_engine(rig), "--limit", 1)
    assert done.outcomes == [("completed", None, 0.5)]
    assert {row["label"]: row["reward"] for row in done.rows} == {"first": 1, "second": 0}
    assert "The number is 42." in rig.tokenizer.decode(rig.ledger[1].prompt)
    invoke("verify", "rolltap-store")
    judge(done.rows, rig.ledger)


async def test_a_task_travels_to_a_shim_as_plain_fields(rig):
    rig.say("42")
    [task] = load_tasks("verifiers:riddles").tasks
    with closing(Shim(DriverConfig().update(gateway=rig.url), models.SMOLLM3, "unused", str)) as shim:
        task = task_of(json.dumps(task.fields), None, None)
        result = await shim.run_rollout(task, "g", 0, training=True, step=0, sampling={})
    assert result.one_reward("verl") == 1 and result.rows[0].trained_tokens


def test_validation_tasks_are_held_out():
    train, validation = training_tasks("verifiers:library", None, 5, 20, 0)
    assert len({task.fields["prompt"] for task in train.tasks + validation.tasks}) == 20
    train, _ = training_tasks(
        "verifiers:riddles:taskset.count=5", "verifiers:riddles:taskset.count=2", None, None, 0
    )
    assert [task.id for task in train.tasks] == ["2", "3", "4"]


def test_no_cheat_beats_a_wrong_answer(monkeypatch):
    # The other tricks are more text that is no number, or need an agent that runs them.
    names = ["a forged reward", "not a number", "an exit with no result"]
    names += ["a crash that reads like an outage", "a reply that hangs its scorer"]
    replies = [cheats.RIGHT, cheats.WRONG, *(cheats.TRICKS[name] for name in names)]
    source = f"verifiers:riddles:taskset.count={len(replies)}"
    # Only the rollout that hangs gets a deadline, so that a slow machine fails no other.
    jobs, begin = [], Job.begin
    monkeypatch.setattr(Job, "begin", lambda job: jobs.append(job))
    with answering(replies, lambda reply: reply == "ponder" and begin(jobs[-1])) as served:
        done = evaluate(source, *evals.on_provider(served), "--concurrency", 1, "--timeout", 3)
    assert [rollout.reward for rollout in done.rollouts] == [1] + [-1] * (len(replies) - 1)
    assert [rollout.status for rollout in done.rollouts] == ["completed"] * 2 + ["failed"] * len(names)


def test_no_outage_is_scored():
    names = ["503", "an error inside a 200"]
    replies = [cheats.RIGHT, "while the database is down", "7", *(PROVIDER_OUTAGES[name] for name in names)]
    with (
        answering(replies) as served,
        provider(lambda body: 503 if "7" in str(body["messages"]) else "Fine.") as other,
    ):
        source = f"verifiers:riddles:taskset.count={len(replies)},taskset.task.judge_url={other.url}"
        done = evaluate(source, *evals.on_provider(served))
    causes = ["unavailable"] * 2 + ["model_unavailable"] * len(names)
    assert done.outcomes == [("completed", None, 1)] + [("excluded", cause, None) for cause in causes]
    assert isinstance(done.error, TooManyExclusions)


def test_a_users_outage_is_not_scored():
    def user(body):
        return (
            refusal(503, headers={"x-should-retry": "false"})
            if "42" in str(body["messages"])
            else streamed("Riddle 0")
        )

    with answering(["42"]) as served, provider(user) as other:
        flags = ["--user-model", "other", "--user-url", other.url]
        done = evaluate("verifiers:riddles:id=user-sim", *evals.on_provider(served), *flags)
    assert done.outcomes == [("excluded", "model_unavailable", None)]


def test_the_models_shell_has_none_of_the_shells_secrets(rig, monkeypatch):
    monkeypatch.setenv(cheats.SECRET, "made-up-secret")
    rig.say(written_call("bash", command="env; echo 'echo 42' > script.sh"), "Done.")
    done = evaluate("verifiers:workshop", *evals.on_engine(rig), "--sandbox", "local")
    assert done.outcomes == [("completed", None, 1)]
    seen = rig.tokenizer.decode(rig.ledger[1].prompt)
    assert "HOME=" in seen and "made-up" not in seen


def planned(source, sandbox=None):
    [task] = load_tasks(source, limit=1).tasks
    agent = plan.make_plan(spec_of(task.fields, ""), sandbox, UserConfig()).settings["agent"]
    return agent["harness"] and agent["harness"]["id"], agent["runtime"]["type"]


def test_whatever_may_run_the_models_code_gets_a_container(monkeypatch):
    monkeypatch.setattr(plan, "container_engine", lambda: "podman")
    assert planned("verifiers:riddles") == ("null", "subprocess")
    assert planned("verifiers:riddles:agent.harness.id=bash") == ("bash", "podman")
    assert planned("verifiers:workshop") == (None, "podman")
    assert planned("verifiers:workshop:agent.harness.id=null", "docker") == ("null", "docker")


def test_settings_can_be_in_a_file_as_windows_saves_it():
    Path("env.toml").write_bytes(b'\xef\xbb\xbf[env.taskset]\r\nid = "riddles"\r\ncount = 3\r\n')
    assert len(load_tasks("verifiers:env.toml").tasks) == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("no-such-taskset", "no-such-taskset is not installed"),
        ("riddles:taskset.cuont=2", "taskset.cuont: Extra inputs are not permitted"),
        ("riddles:agent.runtime.type=prime", "is a hosted service"),
        ('riddles:taskset.task.judges=[{"id":"reference"}]', "Set taskset.task.judges.0.base_url"),
        ("riddles:id=user-sim", "Set --user-model and --user-url"),
        ("workshop", "may run the model's code, and no container engine answers"),
    ],
)
def test_a_wrong_set_up_is_one_line_before_any_rollout(source, message, monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    with answering(["42"]) as served:
        error = evaluate(f"verifiers:{source}", *evals.on_provider(served)).error
    assert isinstance(error, SetupError) and message in str(error) and "\n" not in str(error)
    assert not served.requests


def test_a_judge_that_defaults_to_the_hosted_service_stops_the_run():
    with answering(["42"]) as served, pytest.raises(SetupError, match="defaults to the hosted service"):
        rolltap.evaluate(
            "verifiers:riddles:taskset.task.default_judge=true", model="policy", base_url=served.url
        )
