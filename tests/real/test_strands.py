"""The Strands example on a real model, under `rolltap runtime` and addressed by its ARN."""

import json
import os

import pytest

import rolltap
from tests.support import models
from tests.support.processes import ROOT, run_cli
from tests.support.runtime import running_sessions, stand_in

pytestmark = pytest.mark.slow

TASK = {
    "question": "A depot has 348 crates of 27 apples each. How many apples is that?",
    "answer": "#### 9396",
}


def test_it_leaves_scored_grouped_rows_that_a_forward_pass_reproduces(tmp_path):
    (tmp_path / "tasks.jsonl").write_text(json.dumps(TASK))
    with stand_in(ROOT / "examples/strands_math/app.py") as (url, arn):
        flags = ["--agent", arn, "--model", models.GRANITE, "--attempts", 2, "--max-tokens", 128, "--json"]
        environment = os.environ | {"AWS_ENDPOINT_URL_BEDROCK_AGENTCORE": url}
        done = run_cli("eval", "tasks.jsonl", *flags, cwd=tmp_path, env=environment, timeout=1200)
        assert done.returncode == 0, done.stderr
        assert running_sessions(url) == []

    rows = rolltap.read(tmp_path / "rolltap-store").to_pylist()
    assert json.loads(done.stdout)["scored"] == 2
    assert (sorted(row["attempt"] for row in rows), len({row["group_id"] for row in rows})) == ([0, 1], 1)
    assert max(models.forward_gap(models.causal_lm(models.GRANITE), row) for row in rows) < 1e-3
