import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rolltap.server import relay
from tests.clients.install import ENVIRONMENTS
from tests.support.processes import ROOT, clean_environment, running

PAGE = (ROOT / "docs/clients.md").read_text()


def snippet(heading):
    """The language and text of the first code block under a heading of the docs."""
    return re.search(rf"^#+ {re.escape(heading)}\n.*?^```(\w+)\n(.*?)^```", PAGE, re.S | re.M).groups()


@pytest.fixture(autouse=True)
def _keep_alives_in_every_stream(monkeypatch):
    monkeypatch.setattr(relay, "KEEP_ALIVE_SECONDS", 0.002)


@pytest.fixture
def workspace(tmp_path):
    (folder := tmp_path / "work").mkdir()
    (folder / "pear").write_text("180 g\n")
    (folder / "plum").write_text("60 g\n")
    return folder


@pytest.fixture
def play(tmp_path, workspace):
    """Runs an example from the docs, after some replacements, and returns its exit status and output."""
    (home := tmp_path / "home").mkdir()

    def run(rig, heading, environment, edits=None, **variables):
        language, code = snippet(heading)
        for old, new in (edits or {}).items():
            assert old in code
            code = code.replace(old, new)
        scripts = Path(sys.executable).parent
        if environment:
            routes = Path("/proc/net/route").read_text().splitlines()[1:]
            assert not routes, "These clients call out on their own. Run them with `make test-clients`."
            scripts = ENVIRONMENTS / environment / "bin"
        command = ["bash", "-c", code]
        if language == "python":
            (tmp_path / "example.py").write_text(snippet("Python")[1] + code)
            command = [scripts / "python", tmp_path / "example.py"]
        own = {"BASE_URL": f"{rig.url}/v1", "API_KEY": "s1", "PATH": f"{scripts}:{os.environ['PATH']}"}
        quiet = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "OTEL_SDK_DISABLED": "true"}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        env = clean_environment(home, **own | quiet | variables)
        with running(command, cwd=workspace, env=env, **streams) as process:
            output = process.communicate(timeout=300)[0]
        print(output)
        return process.returncode, output

    return run
