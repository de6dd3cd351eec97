"""A run that fails does not look better than an honest one whose rewards are negative."""

from pathlib import Path

import pytest

import rolltap
from rolltap.viewer import overview
from rolltap.viewer.inventory import Inventory
from tests.support import evals
from tests.support.commands import invoke
from tests.support.provider import provider, refusal

pytestmark = pytest.mark.real
TASKS = [{"id": name, "prompt": name, "answer": 1} for name in ("easy", "hard")]


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cost(task, result):
    return -int(result["answer"])


def run(easy, hard, **settings):
    replies = {"easy": easy, "hard": hard}
    with provider(lambda body: replies[body["messages"][0]["content"]]) as served:
        return rolltap.evaluate(TASKS, model="m", base_url=served.url, concurrency=1, **settings)


def too_long(body=None):
    return refusal(400, "This model's maximum context length is 8192 tokens.")


def test_a_run_of_failures_has_no_mean_where_rewards_may_be_negative():
    report = run(too_long(), too_long(), evaluator=cost)
    assert report.scored == 2 and report.mean_reward is None and not report.pass_at_k
    assert [result.mean_reward for result in report.results] == [None, None]
    assert run(too_long(), too_long(), evaluator=cost, failure_reward=-9).mean_reward == -9
    assert run(too_long(), too_long()).mean_reward == 0
    with provider(too_long) as served:
        assert (
            evals.evaluate(TASKS, *evals.on_provider(served), "--evaluator", "math").report["mean_reward"]
            == 0
        )
        printed = invoke("eval", "tasks.jsonl", *evals.on_provider(served), "--evaluator", f"{__name__}:cost")
    assert "none, since every rollout failed" in printed


def test_a_failure_is_never_compared_as_better_than_the_other_runs_attempt():
    honest = run("1", "5", evaluator=cost)
    for easy in (too_long(), "1"):
        failing = run(easy, too_long(), evaluator=cost)
        assert rolltap.compare(honest, failing).mean_b == rolltap.compare(failing, honest).mean_a == -3
    assert rolltap.compare(honest, run("1", too_long(), evaluator=cost, failure_reward=0)).mean_b == -0.5
    assert rolltap.compare(run("1", "1"), run(too_long(), too_long())).difference == -1


@pytest.mark.real
def test_score_and_the_viewer_give_a_run_of_failures_no_mean_either():
    run(too_long(), too_long(), evaluator=cost)
    command = ["score", "rolltap-store", "--evaluator", f"{__name__}:cost"]

    def shown():
        known = Inventory("rolltap-store", Path("rolltap-store"))
        known.refresh()
        return overview.overview(known, overview.Scope())["mean_reward"]

    assert "there is no mean reward" in invoke(*command) and shown() is None
    assert "mean reward -9.000" in invoke(*command, "--failure-reward", -9) and shown() == -9
