import subprocess
import sys

import pytest

from bench.chaos import BLOWS
from tests.support.processes import ROOT

pytestmark = pytest.mark.real


def test_no_blow_loses_a_session_or_trains_or_scores_anything_wrong():
    command = ["unshare", "--map-root-user", "--mount", sys.executable, "-m", "bench.chaos", "--no-plain"]
    command += ["--turns", "640", "--blows", str(len(BLOWS))]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"1  blows: {blow}\n" in done.stdout for blow in BLOWS)
    assert "rollouts rightly completed" in done.stdout and "late rewards acknowledged" in done.stdout
