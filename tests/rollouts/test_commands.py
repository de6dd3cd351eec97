"""`--agent-command`."""

import json
import shlex
import sys
import textwrap
from pathlib import Path

import pytest

import rolltap
from rolltap.errors import SetupError
from tests.support.commands import invoke
from tests.support.processes import ROLLTAP, running
from tests.support.rig import wait_until
from tests.support.runtime import alive
from tests.support.scripted import judge

COMMAND = f"{shlex.quote(sys.executable)} agent.py"
# One child stays in its session with no variables, and one leaves both its parent and its session.
DAEMONS = """
    import subprocess, time
    script = "env -i sleep 600 & echo $!; setsid sleep 600 & echo $!"
    with open("draft", "w") as pids:
        subprocess.run(["sh", "-c", script], stdout=pids)
    os.rename("draft", "pids")
"""


@pytest.fixture
def evaluate(rig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, *flags, task=None):
        Path("agent.py").write_text("import json, os, sys\n" + textwrap.dedent(source))
        Path("tasks.jsonl").write_text(json.dumps(task or {"prompt": "6 x 7?", "answer": "42"}))
        try:
            invoke("eval", "tasks.jsonl", "--gateway", rig.url, "--agent-command", COMMAND, *flags)
        except SetupError as error:
            if "No rollout" not in str(error):
                raise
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
        anthropic.Anthropic().messages.create(model="any", max_tokens=9, messages=messages)
        print(tempfile.gettempdir())
        print("a warning", file=sys.stderr)
        print(json.dumps({"reward": 0.5, "metrics": {"calls": 2}}))
    """
    prompt = "$(touch hacked); `touch hacked` é\n'\""
    rig.say("a", "b")
    [row] = evaluate(source, task={"prompt": prompt})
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
        ("print(json.dumps({'reward': float('nan')}))", ("excluded", "invalid_reward", None)),
        ("print(42); sys.exit(3)", ("failed", "agent_error", 0)),
    ],
)
def test_its_last_line_is_its_result(evaluate, source, outcome):
    [row] = evaluate(source)
    assert (row["status"], row["cause"], row["reward"]) == outcome


@pytest.mark.parametrize(("ending", "cause"), [("print(42)", None), ("time.sleep(600)", "timeout")])
def test_its_process_tree_ends_with_it(evaluate, ending, cause):
    [row] = evaluate(f"{DAEMONS}    {ending}", "--timeout", 4 if cause else 600)
    assert row["cause"] == cause
    pids = Path("pids").read_text().split()
    assert len(pids) == 2
    wait_until(lambda: not any(map(alive, pids)))


def test_a_resumed_run_ends_what_a_killed_one_left(rig, evaluate):
    source = f"    if os.path.exists('pids'): sys.exit(print(42)){DAEMONS}    time.sleep(600)"
    Path("agent.py").write_text("import json, os, sys\n" + textwrap.dedent(source))
    Path("tasks.jsonl").write_text(json.dumps({"prompt": "6 x 7?", "answer": "42"}))
    with running([*ROLLTAP, "eval", "tasks.jsonl", "--gateway", rig.url, "--agent-command", COMMAND]):
        wait_until(Path("pids").exists, 120)
    pids = Path("pids").read_text().split()
    assert all(map(alive, pids))
    assert [row["cause"] for row in evaluate(source)] == ["interrupted", None]
    wait_until(lambda: not any(map(alive, pids)))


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
        evaluate("", *flags)
