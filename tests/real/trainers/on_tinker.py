"""`rolltap train --backend tinker`, against SkyRL's Tinker server on JAX."""

import json
import sys
import time
from contextlib import suppress

import httpx
import pytest
from transformers import AutoModelForCausalLM

import rolltap
from tests.real.trainers.common import MODEL
from tests.support.models import forward_gap
from tests.support.processes import free_port, run_cli, running
from tests.support.trainees import TWO_TURNS


@pytest.fixture
def server(tmp_path):
    port = free_port()
    command = ["uv", "run", "--no-project", "--python", sys.executable, "-m", "skyrl.tinker.api"]
    command += ["--host", "127.0.0.1", "--port", port, "--base-model", MODEL, "--backend", "jax"]
    command += ["--backend-config", '{"max_lora_adapters": 4, "max_lora_rank": 8}']
    command += ["--database-url", f"sqlite:///{tmp_path}/tinker.db", "--checkpoints-base", tmp_path / "saved"]
    with running(command, cwd=tmp_path) as process:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                httpx.get(f"http://127.0.0.1:{port}/api/v1/healthz").raise_for_status()
                break
            time.sleep(1)
        assert process.poll() is None
        yield f"http://127.0.0.1:{port}"


def test_it_trains_and_resumes_and_the_logprobs_agree(server, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "Say something."}')
    flags = f"--agent {TWO_TURNS} --groups 1 --group-size 4 --max-tokens 4 --lora-rank 8".split()
    flags += ["--model", MODEL, "--store", tmp_path, "--run-id", "r", "--learning-rate", 0.01]
    flags += ["--backend", "tinker", "--tinker-url", server]
    for steps in (1, 2):
        done = run_cli("train", tmp_path / "tasks.jsonl", *flags, "--steps", steps, timeout=900)
        assert done.returncode == 0, done.stderr
    assert "Resuming r at step 1" in done.stdout and "tinker://" in done.stdout

    lines = [json.loads(line) for line in (tmp_path / "runs/r/metrics.jsonl").read_text().splitlines()]
    print("largest logprob gaps", [line["logprob_gap_max"] for line in lines])
    assert [(line["rows"], line["logprob_gap_max"] < 1e-3) for line in lines] == [(4, True)] * 2

    # The first step sampled from the base model, and the second from the weights that the checkpoint held.
    base = AutoModelForCausalLM.from_pretrained(MODEL)
    gaps = {row["step"]: forward_gap(base, row) for row in rolltap.read(tmp_path).to_pylist()}
    assert gaps[0] < 1e-3 < 1e-2 < gaps[1]
