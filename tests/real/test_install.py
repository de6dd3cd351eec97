"""A plain install, away from the checkout and without torch."""

import subprocess
import sys

import httpx
import pytest

import rolltap
from tests.support import models
from tests.support.processes import ROOT, run_cli, serving
from tests.support.rig import user
from tests.support.scripted import ScriptedEngine, judge

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_serve_works_from_a_plain_install(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
        [requirement] = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    scripts = tmp_path / "venv/bin"
    subprocess.run(
        [scripts / "pip", "install", "-q", "-c", ROOT / "constraints.txt", requirement], check=True
    )
    assert subprocess.run([scripts / "pip", "show", "-q", "torch"]).returncode == 1

    installed = {"command": [scripts / "rolltap"], "cwd": tmp_path}
    [line] = run_cli("serve", "--model", models.SMOLLM2, "--port", 0, **installed).stderr.splitlines()
    assert "pip install '.[local]'" in line

    engine = ScriptedEngine(models.tokenizer(models.SMOLLM2))
    engine.say("hello")
    with serving("--model", models.SMOLLM2, "--engine", engine.url, **installed) as (process, url):
        httpx.post(f"{url}/v1/chat/completions", json={"messages": [user("go")]}).raise_for_status()
        process.terminate()
        process.wait(30)
    engine.close()
    judge(rolltap.read(tmp_path / "rolltap-store").to_pylist(), engine.ledger)
