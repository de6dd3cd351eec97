"""The Docker image, under Podman, beside real SGLang."""

import json
import os
import re
import subprocess
import uuid
from contextlib import contextmanager

import httpx
import openai
import pytest

import rolltap
from tests.real.conftest import sglang_server
from tests.rollouts.test_remote_agents import write_app
from tests.support import models, stores
from tests.support.processes import CACHE, ROOT, free_port, running
from tests.support.rig import ask, user
from tests.support.runtime import stand_in

pytestmark = pytest.mark.image

s3 = stores.s3
FOLDER = CACHE / "podman"


def podman(*arguments):
    settings = [f"CONTAINERS_CONF={FOLDER}/containers.conf", f"CONTAINERS_STORAGE_CONF={FOLDER}/storage.conf"]
    return ["env", *settings, "podman", *map(str, arguments)]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    subprocess.run(["bash", ROOT / "tests/real/image.sh", FOLDER], check=True)
    with sglang_server(tmp_path_factory.mktemp("sglang")) as url:
        yield url


@pytest.fixture
def volume(tmp_path):
    (tmp_path / "volume").mkdir()
    os.chown(tmp_path / "volume", 1000, 1000)
    return tmp_path / "volume"


@contextmanager
def container(engine, volume, *arguments, **variables):
    """It shares the host's loopback. Yields its name and its process."""
    name = f"rolltap-{uuid.uuid4().hex}"
    variables |= {"ROLLTAP_MODEL": "/model", "ROLLTAP_ENGINE": engine, "ROLLTAP_HOST": "127.0.0.1"}
    flags = [
        "--name",
        name,
        "--pull",
        "never",
        "--network",
        "host",
        "--env",
        "AWS_*",
        "--env",
        "HF_HUB_OFFLINE=1",
    ]
    flags += ["--volume", f"{volume}:/store", "--volume", f"{CACHE}/sglang/model:/model:ro"]
    flags += [f"--env={key}={value}" for key, value in variables.items()]
    try:
        with running(podman("run", *flags, "rolltap", *arguments), stdout=subprocess.PIPE) as process:
            yield name, process
    finally:
        subprocess.run(podman("rm", "--force", "--time", 0, name), check=True)


def test_a_conversation_leaves_an_exact_row_on_the_host(engine, volume):
    with container(engine, volume, ROLLTAP_PORT=free_port(), ROLLTAP_ADMIN_KEY="admin") as (name, process):
        url = next(found[1] for line in process.stdout if (found := re.search(r"(http://\S+)/v1$", line)))
        subprocess.run(podman("healthcheck", "run", name), check=True)
        with httpx.Client(base_url=url, headers={"Authorization": "Bearer admin"}) as admin:
            session = admin.post("/sessions", json={}).json()
            messages = []
            with openai.OpenAI(base_url=session["base_url"], api_key=session["api_key"]) as client:
                for stream in (False, True):
                    messages.append(user("Name a colour."))
                    messages.append(ask(client, messages, stream=stream, max_tokens=8)[0]["message"])
            admin.post(f"/sessions/{session['session_id']}/finish", json={"reward": 1}).raise_for_status()
        subprocess.run(podman("stop", "--time", 60, name), check=True)
        assert process.wait(30) == 0
    [row] = rolltap.read(volume).to_pylist()
    assert (len(row["turns"]), row["reward"]) == (2, 1)
    assert models.forward_gap(models.causal_lm(models.SMOLLM2), row) < 1e-3
    assert {path.stat().st_uid for path in volume.rglob("*")} == {1000}


def test_it_runs_an_agent_on_agentcore_and_stores_on_s3(engine, volume, s3, tmp_path):
    (volume / "tasks.jsonl").write_text(json.dumps({"worth": 0.5}))
    store = s3.new_store()
    with stand_in(write_app(tmp_path, "ours")) as (url, arn):
        command = ["eval", "/store/tasks.jsonl", "--agent", arn, "--max-tokens", 4]
        command += ["--store", store, "--journal", "/store/journal", "--port", 0]
        # The container has the engine's model at another path.
        command += ["--engine-model", "smol"]
        with container(engine, volume, *command, AWS_ENDPOINT_URL_BEDROCK_AGENTCORE=url) as (_, process):
            printed = process.stdout.read()
            assert process.wait(30) == 0, printed
    [row] = rolltap.read(store).to_pylist()
    assert row["reward"] == 0.5
    assert models.forward_gap(models.causal_lm(models.SMOLLM2), row) < 1e-3
