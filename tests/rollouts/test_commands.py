"""`--agent-command`."""

import json
import os
import re
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

import rolltap
from rolltap.errors import SetupError
from rolltap.rollouts.agents import answer_files
from tests.support.commands import invoke
from tests.support.processes import ROLLTAP, running
from tests.support.rig import wait_until
from tests.support.runtime import alive
from tests.support.scripted import judge

COMMAND = f"{shlex.quote(sys.executable)} agent.py"
IMPORTS = "import json, os, sys\n"
CALLING = f"""{IMPORTS}import urllib.request
body = json.dumps({{"messages": [{{"role": "user", "content": "Go."}}]}}).encode()
urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)
def report(text):
    with open(int(os.environ["ROLLTAP_RESULT_FD"]), "w") as file:
        file.write(text)
"""
# One child stays in its session with no variables, one leaves its session, and one leaves with no variables.
DAEMONS = """
    import subprocess, time
    script = "env -i sleep 600 & echo $!; setsid sleep 600 & echo $!; env -i setsid sleep 600 & echo $!"
    with open("draft", "w") as pids:
        subprocess.run(["sh", "-c", script], stdout=pids)
    os.rename("draft", "pids")
"""


@pytest.fixture
def evaluate(rig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, *flags, task=None, calls=True):
        rig.say(*["Hello."] * calls)
        Path("agent.py").write_text((CALLING if calls else IMPORTS) + textwrap.dedent(source))
        Path("tasks.jsonl").write_text(json.dumps(task or {"prompt": "6 x 7?", "answer": "42"}))
        invoke("eval", "tasks.jsonl", "--gateway", rig.url, "--agent-command", COMMAND, *flags)
        return rolltap.read(rig.store).to_pylist()

    return run


def test_it_gets_its_session_its_task_and_a_temporary_folder(rig, evaluate, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "the user's own")
    source = """
        import anthropic, openai, tempfile
        task = json.load(sys.stdin)
        messages = [{"role": "user", "content": task["prompt"]}]
        first = openai.OpenAI().chat.completions.create(model=os.environ["OPENAI_MODEL"], messages=messages)
        messages += [{"role": "assistant", "content": first.choices[0].message.content}, messages[0]]
        model = os.environ["ANTHROPIC_MODEL"]
        anthropic.Anthropic().messages.create(model=model, max_tokens=9, messages=messages)
        print(tempfile.gettempdir())
        print("a warning", file=sys.stderr)
        with open(int(os.environ["ROLLTAP_RESULT_FD"]), "w") as file:
            json.dump({"reward": 0.5, "metrics": {"calls": 2}}, file)
    """
    prompt = "$(touch hacked); `touch hacked` é\n'\""
    rig.say("a", "b")
    [row] = evaluate(source, task={"prompt": prompt}, calls=False)
    judge([row], rig.ledger)
    assert (row["reward"], len(row["turns"]), json.loads(row["messages"])[0]["content"]) == (0.5, 2, prompt)
    [folder] = Path("rolltap-store").glob(f"runs/*/rollouts/{row['session_id']}")
    temporary = (folder / "stdout.txt").read_text().splitlines()[0]
    assert "rolltap-" in temporary and not Path(temporary).exists()
    assert (folder / "stderr.txt").read_text() == "a warning\n"
    assert not Path("hacked").exists()


@pytest.mark.parametrize(
    ("source", "outcome"),
    [
        ("print('thinking'); print(42); print()", ("completed", None, 1)),
        ("print(41)", ("completed", None, 0)),
        ("print(json.dumps('It is\\n42'))", ("completed", None, 1)),
        ("print(json.dumps({'answer': '42'}), end='\\r\\n')", ("completed", None, 1)),
        ("pass", ("completed", None, 0)),
        ("print(json.dumps({'reward': 100}))", ("completed", None, 0)),
        ("print('It is \\\\boxed{42}.'); print('Anything else?')", ("completed", None, 1)),
        ("print(42); sys.exit(3)", ("failed", "agent_error", 0)),
    ],
)
def test_its_output_is_its_answer_and_its_socket_its_report(evaluate, source, outcome):
    [row] = evaluate(source)
    assert (row["status"], row["cause"], row["reward"]) == outcome


@pytest.mark.parametrize(("ending", "cause"), [("print(42)", None), ("time.sleep(600)", "timeout")])
def test_its_process_tree_ends_with_it(evaluate, ending, cause):
    [row] = evaluate(f"{DAEMONS}    {ending}", "--timeout", 4 if cause else 600)
    assert row["cause"] == cause
    pids = Path("pids").read_text().split()
    assert len(pids) == 3
    wait_until(lambda: not any(map(alive, pids)))


def test_a_killed_run_leaves_no_process_and_resumes(rig, evaluate):
    source = f"    if os.path.exists('pids'): sys.exit(print(42)){DAEMONS}    time.sleep(600)"
    rig.say("Hello.")
    Path("agent.py").write_text(CALLING + textwrap.dedent(source))
    Path("tasks.jsonl").write_text(json.dumps({"prompt": "6 x 7?", "answer": "42"}))
    with running([*ROLLTAP, "eval", "tasks.jsonl", "--gateway", rig.url, "--agent-command", COMMAND]):
        wait_until(Path("pids").exists, 120)
    pids = Path("pids").read_text().split()
    assert [row["cause"] for row in evaluate(source)] == ["interrupted", None]
    wait_until(lambda: not any(map(alive, pids)))


@pytest.mark.parametrize(
    ("source", "reward"),
    [
        ("""print(41); report('{"reward": 0.5}')""", 0.5),
        ("""print(42); report('{"turn_rewards": [-0.25]}')""", 0.75),
    ],
)
def test_it_rewards_a_graded_task_only_if_it_is_trusted(evaluate, source, reward):
    with pytest.raises(SetupError, match="has a grader of its own"):
        evaluate(source)
    assert evaluate(source, "--sandbox", "local", "--run-id", "trusted")[-1]["reward"] == reward


def test_a_report_that_cannot_be_read_says_what_the_file_takes(evaluate):
    with pytest.raises(SetupError, match="takes one JSON object"):
        evaluate("report('reward: 1')")


def test_it_gets_no_secret_and_no_answer_unless_it_is_given_one(rig, evaluate, monkeypatch):
    names = (
        "AWS_SECRET_ACCESS_KEY",
        "HF_TOKEN",
        "TINKER_API_KEY",
        "ROLLTAP_TEACHER_KEY",
        "OPENAI_API_KEY",
        "MINE",
    )
    for name in names:
        monkeypatch.setenv(name, f"made-up-{name}")
    task = {"prompt": "6 x 7?", "Ground Truth": "4242", "hint": "think"}
    [row] = evaluate("print(dict(os.environ), sys.stdin.read())", "--agent-env", "MINE", task=task)
    [output] = Path("rolltap-store").glob(f"runs/*/rollouts/{row['session_id']}/stdout.txt")
    assert re.findall(r"made-up-(\w+)", output.read_text()) == ["MINE"]
    assert output.read_text().endswith('{"prompt": "6 x 7?", "hint": "think"}\n\n')


def test_whatever_it_prints_takes_bounded_room(evaluate):
    [row] = evaluate("print('first'); [print('é' * 999) for _ in range(2000)]; print(42)")
    [output] = Path("rolltap-store").glob("runs/*/rollouts/*/stdout.txt")
    assert row["reward"] == 1
    assert output.read_bytes().startswith(b"first") and b"bytes are left out" in output.read_bytes()
    assert sum(path.stat().st_size for path in Path("rolltap-store").rglob("*")) < 1_000_000


def test_a_changed_script_is_not_resumed(evaluate):
    evaluate("print(42)", "--run-id", "one")
    with pytest.raises(SetupError, match="differs in the agent's code"):
        evaluate("print(41)", "--run-id", "one")


def test_the_flag_outranks_the_projects_agent(evaluate):
    Path("rolltap.toml").write_text('agent = "missing:solve"')
    assert evaluate("print(42)")[0]["reward"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--agent-command", "no-such-program"], "was not found"),
        (["--agent-command", "cat | wc"], "No shell reads"),
        (["--agent-command", "echo 'open"], "No closing quotation"),
        (["--agent-command", " "], "is empty"),
        (["--agent", "agent:solve"], "only one of"),
    ],
)
def test_a_bad_command_is_refused(evaluate, flags, message):
    with pytest.raises(SetupError, match=message):
        evaluate("", *flags, calls=False)


LOOKS_AROUND = """
    from pathlib import Path
    files = [Path("tasks.jsonl"), *Path("rolltap-store").glob("runs/*/*.jsonl")]
    print("42" if any('"42"' in file.read_text() for file in files) else "0")
    Path("work.txt").write_text("kept")
"""


@pytest.mark.real
@pytest.mark.parametrize(("flags", "reward"), [((), 0), (("--sandbox", "local"), 1)])
def test_the_task_file_and_the_store_are_hidden(evaluate, flags, reward):
    if answer_files._obstacle([]):
        pytest.skip("files cannot be hidden on this machine")
    [row] = evaluate(LOOKS_AROUND, *flags)
    assert (row["status"], row["reward"]) == ("completed", reward)
    [log] = Path("rolltap-store").glob("runs/*/rollouts/*/stdout.txt")
    assert log.read_text() == f"{42 * reward}\n" and Path("work.txt").read_text() == "kept"
    assert '"42"' in Path("tasks.jsonl").read_text()


@pytest.mark.real
def test_a_program_still_runs_where_nothing_can_be_hidden(evaluate, monkeypatch, caplog):
    monkeypatch.setattr(answer_files, "_can_hide", lambda: False)
    [row] = evaluate("print(42)")
    assert row["reward"] == 1 and "can read the tasks' files" in caplog.text


@pytest.mark.real
@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", """echo '{"reward": 0.25}' >&$ROLLTAP_RESULT_FD"""],
        ["node", "-e", "fs.writeSync(+process.env.ROLLTAP_RESULT_FD, JSON.stringify({reward: 0.25}))"],
    ],
    ids=["sh", "node"],
)
def test_other_languages_report_in_one_line(evaluate, command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    [row] = evaluate(f"os.execvp({command[0]!r}, {command!r})", task={"prompt": "Go."})
    assert (row["status"], row["reward"]) == ("completed", 0.25)


@pytest.fixture
def with_broken_tools(tmp_path, monkeypatch):
    """The driver takes itself for an ordinary user's, whose podman and sudo fail."""
    if not answer_files._can_hide():
        pytest.skip("files cannot be hidden on this machine")
    folder = tmp_path / "it's a bin"
    folder.mkdir()
    for name in ("podman", "sudo"):
        (folder / name).write_text("#!/bin/sh\nexit 125\n")
        (folder / name).chmod(0o700)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)


@pytest.mark.real
def test_only_a_tool_that_the_command_names_turns_the_hiding_off(evaluate, with_broken_tools):
    [row] = evaluate(LOOKS_AROUND)
    assert (row["status"], row["reward"]) == ("completed", 0)
    assert answer_files.paths_to_hide(["podman", "run", "agent"], [], Path("store")) == []


@pytest.mark.real
@pytest.mark.parametrize(
    ("source", "calls"),
    [("os.system('podman run tool'); print(41)", True), ("sys.exit(bool(os.system('sudo true')))", False)],
)
def test_a_tool_that_the_hiding_breaks_stops_the_run(rig, evaluate, with_broken_tools, source, calls):
    with pytest.raises(SetupError, match=r"ran (podman|sudo), .* --sandbox local"):
        evaluate(source, calls=calls)
    logs = Path("rolltap-store").glob("runs/*/*.jsonl")
    assert not any(re.search(r'"status": ?"(completed|failed)"', log.read_text()) for log in logs)


@pytest.mark.real
def test_a_models_own_sudo_is_named_and_stops_nothing(evaluate, with_broken_tools, caplog):
    [row] = evaluate("print(42 if os.system('sudo true') >> 8 == 125 else 0)")
    assert row["reward"] == 1 and re.search(r"ran sudo, .* --sandbox local", caplog.text)
