"""The viewer in headless Chromium, cut off from the network. The checks are in in_browser.py."""

import os
import sys

import pytest

from tests.support import models
from tests.support.processes import ROOT, clean_environment, isolated, running

pytestmark = pytest.mark.real


def test_the_viewer_in_a_browser(tmp_path):
    # It is downloaded here, where there is a network.
    models.tokenizer(models.SMOLLM2)
    command = [sys.executable, "-m", "pytest", f"--basetemp={tmp_path / 'inner'}", "tests/real/in_browser.py"]
    environment = clean_environment(tmp_path, PYTHONPATH=os.environ.get("PYTHONPATH", ""))
    with running(isolated(*command), cwd=ROOT, env=environment) as process:
        assert process.wait(900) == 0
