"""Copies a training run's settings and metrics to MLflow, which may be down for any part of the run."""

import logging
import os
import re
import socket
import sys
import threading
from collections import deque
from queue import SimpleQueue
from urllib.parse import urlsplit

import msgspec

from rolltap.agentcore.evidence import causes
from rolltap.errors import SetupError, without_credentials
from rolltap.store.runs import Run
from rolltap.utils.files import atomic_write
from rolltap.utils.json import Json

logger = logging.getLogger("rolltap")

_CLOSE_SECONDS = 60
_MAX_NAME_LENGTH = 250
_CONNECTION_ERRORS = (ConnectionError, TimeoutError, socket.gaierror)
# These apply unless the user has set them.
_VARIABLES = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # The link that MLflow prints has the password of the tracking URI in it.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # By default MLflow takes four minutes to say that a server is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


class _Progress(msgspec.Struct):
    """Says which MLflow run has a training run's metrics, and how many of them."""

    run_id: str
    # The lines of `metrics.jsonl` up to this `time` have been sent.
    sent_until: float = 0


class MlflowTracker:
    """Sends the lines of `metrics.jsonl` to one MLflow run, on a thread, so that no step waits for it.

    A line that does not arrive is sent again with the next one, or when the run is next started.
    """

    def __init__(self, run: Run, experiment: str) -> None:
        for name, value in _VARIABLES.items():
            os.environ.setdefault(name, value)
        try:
            import mlflow
        except ImportError:
            raise SetupError("--mlflow needs MLflow: pip install mlflow-skinny") from None
        self._run_id = run.id
        self._path = run.folder / "mlflow.json"
        try:
            self._client = mlflow.MlflowClient()
            self._progress = self._resumed(experiment) or self._started(run, experiment)
            self._save_progress()
            self._client.update_run(self._progress.run_id, "RUNNING")
            self._log_settings(run.config)
        except Exception as error:  # noqa: BLE001 - the request's boundary: each store has its own errors.
            raise SetupError(
                f"Cannot log to MLflow at {mlflow.get_tracking_uri()}: {_reason(error)}. "
                "Set MLFLOW_TRACKING_URI to a server that is up, or leave out --mlflow."
            ) from None
        self._unsent = deque(line for line in run.metrics if line.get("time", 0) > self._progress.sent_until)
        self._is_down = False
        self._earlier_error = sys.exception()
        # None asks the thread to send what there is, and a status also ends the MLflow run.
        self._requests: SimpleQueue[str | None] = SimpleQueue()
        self._requests.put(None)
        self._thread = threading.Thread(target=self._work, name="mlflow", daemon=True)
        self._thread.start()

    def send(self, line: Json) -> None:
        self._unsent.append(line)
        self._requests.put(None)

    def close(self) -> None:
        """Send what is left, and end the MLflow run with the status that the current exception implies."""
        error = sys.exception()
        if error is self._earlier_error:
            self._requests.put("FINISHED")
        else:
            self._requests.put("FAILED" if isinstance(error, Exception) else "KILLED")
        self._thread.join(_CLOSE_SECONDS)
        if self._unsent:
            logger.warning(
                "MLflow lacks %d lines of metrics.jsonl. To send them, run this again with --run-id %s.",
                len(self._unsent),
                self._run_id,
            )

    def _resumed(self, experiment: str) -> _Progress | None:
        """Return the MLflow run to go on in: the one that MLFLOW_RUN_ID names, or that of the last start."""
        from mlflow.exceptions import MlflowException

        earlier = None
        if self._path.exists():
            earlier = msgspec.json.decode(self._path.read_bytes(), type=_Progress)
        if named := os.environ.get("MLFLOW_RUN_ID"):
            return earlier if earlier and earlier.run_id == named else _Progress(named)
        if earlier is None:
            return None
        try:
            info = self._client.get_run(earlier.run_id).info
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        else:
            is_in_experiment = self._client.get_experiment(info.experiment_id).name == experiment
            if is_in_experiment and info.lifecycle_stage == "active":
                return earlier
        logger.warning(
            "The experiment %r lacks this run, so it gets a new one with all the steps.", experiment
        )
        return None

    def _started(self, run: Run, experiment: str) -> _Progress:
        from mlflow.exceptions import MlflowException

        if self._client.get_experiment_by_name(experiment) is None:
            try:
                self._client.create_experiment(experiment)
            except MlflowException as error:
                # The runs of a sweep start together.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        stored = self._client.get_experiment_by_name(experiment)
        assert stored is not None
        return _Progress(self._client.create_run(stored.experiment_id, run_name=run.id).info.run_id)

    def _log_settings(self, settings: Json) -> None:
        """Log the settings as parameters. Those cannot change, so a value that has changed is a tag."""
        from mlflow.entities import Param, RunTag

        logged = self._client.get_run(self._progress.run_id).data
        values = {name: str(value) for name, value in settings.items() if value is not None}
        params = [Param(name, value) for name, value in values.items() if name not in logged.params]
        tags = [
            RunTag(name, value)
            for name, value in values.items()
            if value != logged.tags.get(name, logged.params.get(name, value))
        ]
        self._client.log_batch(self._progress.run_id, params=params, tags=tags, synchronous=True)

    def _work(self) -> None:
        status = None
        while status is None:
            status = self._requests.get()
            if status is None and not self._requests.empty():
                continue
            try:
                while self._unsent:
                    self._log_line(self._unsent[0])
                    self._progress.sent_until = self._unsent.popleft()["time"]
                    self._save_progress()
                if status:
                    self._client.set_terminated(self._progress.run_id, status)
                self._is_down = False
            except Exception as error:  # noqa: BLE001 - the thread's boundary: the run must go on.
                if not self._is_down:
                    logger.warning("MLflow failed, and will get its metrics later: %s.", _reason(error))
                self._is_down = True

    def _log_line(self, line: Json) -> None:
        from mlflow.entities import Metric

        # A store in a folder makes a file of each name, so it could not hold both `reward` and `reward/NAME`.
        separator = "." if urlsplit(self._client.tracking_uri).scheme in ("", "file") else "/"
        milliseconds = round(line["time"] * 1000)
        metrics = [
            Metric(_metric_name(name, separator), float(value), milliseconds, line["step"])
            for name, value in line.items()
            if name not in ("step", "time") and isinstance(value, int | float)
        ]
        self._client.log_batch(self._progress.run_id, metrics=metrics, synchronous=True)

    def _save_progress(self) -> None:
        with atomic_write(self._path, durable=False) as draft:
            draft.write_bytes(msgspec.json.encode(self._progress))


def _metric_name(name: str, separator: str) -> str:
    """Spell a name as MLflow takes it. Agents name metrics, and one bad name would fail a whole line."""
    name = name.replace("@", "_at_")
    name = re.sub(r"[^\w./ -]", lambda match: f"_{ord(match[0]):x}_", name)[: _MAX_NAME_LENGTH - 1]
    # A name must also be a path in its normal form.
    parts = (part if part.strip(".") else "_" * (len(part) or 1) for part in name.split("/"))
    return separator.join(parts)[:_MAX_NAME_LENGTH]


def _reason(error: BaseException) -> str:
    # MLflow, requests and urllib3 each wrap a failed connection in a longer message.
    *_, innermost = error, *(cause for cause in causes(error) if isinstance(cause, _CONNECTION_ERRORS))
    return without_credentials(" ".join(str(innermost).split())).rstrip(".")
