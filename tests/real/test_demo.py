"""Real tool-calling rollouts on the embedded engine."""

import json

import pytest

import rolltap
from tests.support import models
from tests.support.processes import run_cli

pytestmark = pytest.mark.slow


def test_the_demo_leaves_tool_calling_rows_that_a_forward_pass_reproduces(tmp_path):
    done = run_cli("demo", "--store", tmp_path, timeout=1200)
    assert done.returncode == 0, done.stderr
    assert "⟦" in done.stdout
    assert str(tmp_path / "shards") in done.stdout

    rows = rolltap.read(tmp_path).to_pylist()
    assert len({row["session_id"] for row in rows}) == len(rows) == 6
    assert any(message["role"] == "tool" for row in rows for message in json.loads(row["messages"]))
    gap = max(models.forward_gap(models.causal_lm(models.GRANITE), row) for row in rows)
    print(f"largest logprob gap: {gap:.1e}")
    assert gap < 1e-3
