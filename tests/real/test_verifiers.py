"""`verifiers:NAME` with the real verifiers, cut off from the network. The checks are in environments/."""

import subprocess

import pytest

from rolltap.errors import SetupError
from rolltap.tasks.environments import environment_of
from rolltap.tasks.loading import load_tasks
from tests.support import models
from tests.support.processes import CACHE, ROOT, clean_environment, isolated, running

pytestmark = pytest.mark.real


def test_verifiers_environments(tmp_path):
    subprocess.run(
        ["bash", ROOT / "tests/real/environments.sh", "verifiers", CACHE / "verifiers"], check=True
    )
    models.tokenizer(models.SMOLLM3)
    pytest_flags = [
        "--noconftest",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path / 'inner'}",
        "--timeout=900",
    ]
    command = [
        CACHE / "verifiers/venv/bin/pytest",
        *pytest_flags,
        "tests/real/environments/verifiers_checks.py",
    ]
    environment = clean_environment(tmp_path, CHAT_TEMPLATE=models.trl_template("qwen3"))
    with running(isolated(*command), cwd=ROOT, env=environment) as process:
        assert process.wait(1500) == 0


def test_a_missing_extra_is_named():
    with pytest.raises(SetupError, match=r"\[verifiers\]"):
        load_tasks("verifiers:riddles")


def test_another_data_sets_field_of_that_name_is_no_environment():
    assert environment_of({"prompt": "Hi.", "verifiers": ["exact"]}) is None
