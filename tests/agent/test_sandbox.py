"""The sandbox's server, under `rolltap runtime`."""

import sys
import time
import uuid

import pytest

from rolltap.agentcore import agent_source
from tests.support.rig import wait_until
from tests.support.runtime import Session, alive, envelope, running_sessions, stand_in

SERVER = agent_source() / "rolltap_agent" / "sandbox.py"


@pytest.fixture(scope="module")
def runtime():
    with stand_in(SERVER, env={"OWN": "own", "AWS_CONTAINER_AUTHORIZATION_TOKEN": "dummy"}) as address:
        yield address


@pytest.fixture(scope="module")
def session(runtime):
    return Session(*runtime)


def send(session, **fields):
    return session.invoke(fields | envelope("start", uuid.uuid4().hex))


def shell(session, line, **fields):
    return send(session, command=["sh", "-c", line], **fields)["result"]


def test_a_command_reports_its_exit_and_output(session):
    assert shell(session, r"cat; printf 'a\377b'; echo é >&2; exit 3") == {
        "exit_code": 3,
        "stdout": "a\ufffdb",
        "stderr": "é\n",
        "timed_out": False,
        "stdout_truncated": False,
        "stderr_truncated": False,
    }
    assert send(session, command=["echo", "$HOME; *"])["result"]["stdout"] == "$HOME; *\n"


def test_files_last_for_the_session_and_are_its_own(session, runtime, tmp_path):
    assert shell(session, "cat b/c.txt", cwd="a", files={"b/c.txt": "é\r\n"})["stdout"] == "é\r\n"
    assert shell(session, "cat a/b/c.txt")["stdout"] == "é\r\n"
    assert shell(Session(*runtime), "ls -A")["stdout"] == ""
    assert shell(session, "pwd", cwd=str(tmp_path))["stdout"] == f"{tmp_path}\n"


def test_the_environment_has_no_aws_credentials(session):
    lines = shell(session, "env", env={"ADDED": "a b"})["stdout"].splitlines()
    assert {"OWN=own", "ADDED=a b"} <= set(lines)
    assert [line for line in lines if line.startswith(("AWS_ACCESS", "AWS_SECRET", "AWS_CONTAINER"))] == []


@pytest.mark.parametrize("then", ["wait", "exec >&- 2>&-; wait"])
def test_a_timeout_kills_the_whole_group(then, session):
    result = shell(session, f"sleep 60 >/dev/null 2>&1 & echo $!; {then}", timeout=0.3)
    assert (result["timed_out"], result["exit_code"]) == (True, -9)
    wait_until(lambda: not alive(result["stdout"]), 5)


def test_output_is_capped(session):
    result = send(session, command=[sys.executable, "-c", "print('x' * 5_000_000)"])["result"]
    assert (result["exit_code"], result["stdout"]) == (0, "x" * 2**20)
    assert (result["stdout_truncated"], result["stderr_truncated"]) == (True, False)
    assert shell(session, "yes >&2", timeout=0.2)["stderr_truncated"]


def test_a_background_command_is_polled(session):
    command = {"command": ["sh", "-c", "until [ -e go ]; do sleep 0.02; done; echo done"]}
    assert session.invoke(command | envelope("start", "slow", background=True))["status"] == "in_progress"
    shell(session, "touch go")
    assert wait_until(lambda: session.invoke(envelope("get", "slow")).get("result"))["stdout"] == "done\n"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"command": ["no-such-program"]}, "Cannot start 'no-such-program'"),
        ({"command": "ls -l"}, "list of strings"),
        ({"command": []}, "list of strings"),
        ({"cwd": "no-such-folder"}, "no-such-folder"),
        ({"env": {"A": 1}}, "`env`"),
        ({"timeout": 0}, "`timeout`"),
        ({"timeout": True}, "`timeout`"),
        ({"stdin": "x"}, "stdin"),
        ({"action": "pause"}, "`action`"),
    ],
)
def test_a_command_that_cannot_start_is_an_error(fields, words, session):
    assert words in send(session, **{"command": ["true"]} | fields)["error"]


def test_files_stay_under_the_working_directory(session, tmp_path):
    cwd = tmp_path / "cwd"
    cwd.mkdir()
    (cwd / "link").symlink_to(tmp_path)
    for name in ("../out", str(tmp_path / "out"), "link/out", ""):
        reply = send(session, command=["true"], cwd=str(cwd), files={"first": "", name: ""})
        assert "not under the working directory" in reply["error"]
    assert [path.name for path in (*tmp_path.iterdir(), *cwd.iterdir())] == ["cwd", "link"]


def test_a_hold_outlasts_the_idle_timeout_and_so_does_a_daemon():
    with stand_in(SERVER, "--idle-timeout", "0.4") as (url, arn):
        session = Session(url, arn)
        assert [session.invoke({"action": "start"}) for _ in range(2)] == [{"status": "ok"}] * 2
        daemon = shell(session, "sleep 60 & echo $!")["stdout"]
        time.sleep(1)
        assert running_sessions(url) == [session.id]
        assert alive(daemon)
        assert session.invoke({"action": "stop"}) == {"status": "ok"}
        wait_until(lambda: not running_sessions(url) and not alive(daemon), 5)
