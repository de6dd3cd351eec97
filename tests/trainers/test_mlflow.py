"""`--mlflow`, with MLflow's own client and a tracking store in a folder."""

import os
import sys
from unittest import mock

import pytest

from rolltap.errors import SetupError
from rolltap.store.runs import Run
from rolltap_trainers.mlflow_tracker import MlflowTracker
from tests.support.commands import invoke, invoke_failing, metrics_in
from tests.support.rig import wait_until

pytestmark = pytest.mark.real


@pytest.fixture
def client(tmp_path):
    variables = {
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    with mock.patch.dict(os.environ, variables):
        os.environ.pop("MLFLOW_RUN_ID", None)
        from mlflow import MlflowClient

        yield MlflowClient()


@pytest.fixture
def train(command, learner, client):
    return [*command, "--mlflow", "pears", "--run-id", "r1", "--val-size", 0, "--keep-uniform"]


def only_run(client, experiment="pears"):
    [run] = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return run


def rewards(client, experiment="pears"):
    history = client.get_metric_history(only_run(client, experiment).info.run_id, "reward")
    return [(metric.step, metric.value) for metric in history]


def logged(store):
    return [(line["step"], line["reward"]) for line in metrics_in(store)]


def test_a_resumed_run_goes_on_in_the_same_run_and_logs_no_secret(train, client, tmp_path):
    train += ["--admin-key", "made-up-secret"]
    invoke(*train, "--steps", 2)
    assert "Resuming" in invoke(*train, "--steps", 3)
    run = only_run(client)
    assert rewards(client) == logged(tmp_path) and len(rewards(client)) == 3
    assert (run.info.run_name, run.info.status) == ("r1", "FINISHED")
    assert (run.data.params["group_size"], run.data.params["steps"], run.data.tags["steps"]) == (
        "3",
        "2",
        "3",
    )
    files = [path for path in (tmp_path / "mlruns").rglob("*") if path.is_file()]
    assert not any(b"made-up-secret" in path.read_bytes() for path in files)

    invoke(*train, "--steps", 4, "--mlflow", "plums")
    assert rewards(client, "plums") == logged(tmp_path) and len(rewards(client)) == 3


def test_a_tracker_that_fails_loses_neither_the_run_nor_a_metric(train, learner, client, tmp_path, caplog):
    def go_down():
        if len(learner.updates) == 1:
            wait_until(lambda: rewards(client))
            (tmp_path / "mlruns").rename(tmp_path / "away")

    learner.on_update = go_down
    assert "Trained model" in invoke(*train, "--steps", 3)
    assert caplog.text.count("MLflow failed") == 1 and "MLflow lacks" in caplog.text
    (tmp_path / "away").rename(tmp_path / "mlruns")
    invoke(*train, "--steps", 3)
    assert sorted(set(rewards(client))) == logged(tmp_path) and len(logged(tmp_path)) == 3
    assert only_run(client).info.status == "FINISHED"


def test_a_run_that_fails_is_marked_so(train, learner, client):
    learner.on_update = mock.Mock(side_effect=SetupError("Out of memory."))
    with pytest.raises(SetupError, match="Out of memory"):
        invoke(*train)
    assert only_run(client).info.status == "FAILED"


def test_no_tracker_is_one_line_before_any_rollout(train, dead_url, tmp_path, monkeypatch):
    os.environ["MLFLOW_TRACKING_URI"] = dead_url.replace("//", "//ann:made-up-secret@")
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    printed, error = invoke_failing(*train)
    assert str(error).startswith(f"Cannot log to MLflow at {dead_url}: ") and "\n" not in str(error)
    assert "Connection refused. Set MLFLOW_TRACKING_URI" in str(error)
    assert "made-up-secret" not in printed + str(error)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(SetupError, match="pip install mlflow-skinny"):
        invoke(*train)
    assert not list(tmp_path.glob("shards/*"))


def test_any_name_of_a_metric_arrives_in_the_run_that_the_platform_names(client, tmp_path):
    run_id = os.environ["MLFLOW_RUN_ID"] = client.create_run("0").info.run_id
    run = Run(tmp_path, "r")
    run.create()
    names = ["reward", "reward/set", "pass@2", "pass^2", "agent/../x", "agent//y/", "agent/é (%)", "a/" * 200]
    tracker = MlflowTracker(run, "pears")
    tracker.send({"step": 0, "time": 1.0, "skipped": "a text"} | {name: len(name) + 0.5 for name in names})
    tracker.close()
    metrics = client.get_run(run_id).data.metrics
    assert len(metrics) == len(names) and metrics["pass_at_2"] == 6.5


@pytest.mark.parametrize("backend", ["verl", "slime"])
def test_the_recipes_refuse_it(command, backend):
    with pytest.raises(SetupError, match="cannot honour --mlflow"):
        invoke(*command, "--backend", backend, "--dry-run", "--mlflow", "pears")
