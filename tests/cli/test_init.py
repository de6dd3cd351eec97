"""`rolltap init`, and the agents that ship with Rolltap."""

import json
import os
import runpy
import subprocess
import sys
import zipfile

import pytest

from rolltap.api.given import Given
from rolltap.cli.init import Template
from rolltap.errors import SetupError
from tests.support.commands import invoke
from tests.support.processes import ROOT, run_cli
from tests.support.rig import call_text
from tests.support.runtime import Session, envelope, stand_in


def config(rig, key="s1", **sampling):
    return {
        "_config": {"base_url": f"{rig.url}/v1", "api_key": key, "model_id": "m", "sampling_params": sampling}
    }


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_new_project_runs_a_rollout(rig, tmp_path, monkeypatch):
    invoke("init", "my-agent")
    project = tmp_path / "my-agent"
    assert (project / "README.md").read_text().startswith("# my-agent\n")
    assert (project / ".dockerignore").is_file()
    monkeypatch.chdir(project)
    assert Given("eval", {}).values
    task = json.loads((project / "tasks.jsonl").read_text().splitlines()[0])
    rig.say("It is 84.", "It is 184.")
    with stand_in(project / "app.py", env={"PYTHONPATH": str(project / "vendor/rolltap-agent")}) as address:
        session = Session(*address)
        right = session.invoke(task | config(rig, top_k=7) | envelope("start", "a"))
        wrong = session.invoke(task | config(rig, "s2") | envelope("start", "b"))
    assert (right["result"], wrong["result"]["reward"]) == ({"reward": 1, "answer": "It is 84."}, 0)
    assert rig.ledger[0].params["top_k"] == 7
    assert task["question"] in rig.text(rig.finish()[0]["token_ids"])


@pytest.mark.parametrize("name", ["", ".", "../up", "a/b", "two words", "-rf", "1st", "a\n", "a" * 49])
def test_a_bad_name_writes_nothing(name, tmp_path):
    with pytest.raises(SetupError, match="cannot name a project"):
        invoke("init", "--", name)
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/app.py").write_text("mine")
    with pytest.raises(SetupError, match="exists already"):
        invoke("init", "mine")
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["mine"]


@pytest.fixture
def own_example(tmp_path, monkeypatch):
    """A folder that stands in for each example's."""
    (folder := tmp_path / "example").mkdir()
    monkeypatch.setattr("rolltap.cli.init._source_of", lambda template: folder)
    return folder


def test_keys_and_rollouts_in_an_example_are_not_copied(own_example, tmp_path):
    for name in ("rolltap.toml", ".env", "rolltap-store/rows", "__pycache__/agent.pyc"):
        (own_example / name).parent.mkdir(exist_ok=True)
        (own_example / name).touch()
    invoke("init", "mine", "--template", "finance")
    assert sorted(path.name for path in (tmp_path / "mine").iterdir()) == [".gitignore", "rolltap.toml"]


def test_a_generator_that_fails_leaves_no_project(own_example, tmp_path):
    (own_example / "make_tasks.py").write_text("raise OSError('No space left')")
    with pytest.raises(SetupError, match=r"make_tasks\.py failed with OSError: No space left$"):
        invoke("init", "mine", "--template", "finance")
    assert not (tmp_path / "mine").exists()


def wheel_of(source, folder):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=source, check=True
    )
    return zipfile.ZipFile(next(folder.glob("*.whl")))


@pytest.mark.real
def test_a_wheel_with_no_checkout_has_the_examples_and_a_buildable_agent(tmp_path):
    with wheel_of(ROOT, tmp_path / "rolltap") as wheel:
        wheel.extractall(tmp_path / "site")
    installed = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = run_cli("init", "fresh", cwd=tmp_path, env=installed)
    assert (done.returncode, done.stderr) == (0, "")
    done = run_cli("init", "coder", "--template", "coding", cwd=tmp_path, env=installed)
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "coder/tasks/add/tests/check.py").is_file()
    shipped = {path.name for path in (tmp_path / "site/rolltap/_examples").iterdir()}
    assert shipped == {name for name in Template if (ROOT / "examples" / name).is_dir()}
    vendored = (tmp_path / "fresh/requirements.txt").read_text().split()[0]
    with wheel_of(tmp_path / "fresh" / vendored, tmp_path / "agent") as wheel:
        built = {name for name in wheel.namelist() if name.startswith("rolltap_agent/")}
    assert built == {f"rolltap_agent/{path.name}" for path in (ROOT / "agent/rolltap_agent").glob("*.*")}


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples/strands_math/app.py"))


async def test_the_strands_example_leaves_one_exact_row(example, rig):
    rig.say(call_text("calculator", expression="(16 - 7) * 200"), "She makes $1,800.")
    task = {"question": "How much?", "answer": "9 * 200 = 1800\n#### 1,800"}
    assert await example["solve"](task | config(rig, top_k=7)) == {"reward": 1, "answer": "She makes $1,800."}
    [row] = rig.finish()
    assert len(row["turns"]) == 2
    assert "<tool_response>\n1800\n" in rig.prompt()
    assert rig.ledger[0].params["top_k"] == 7


async def test_the_strands_example_scores_0_when_it_runs_out(example, rig):
    task = {"prompt": "How much?", "answer": 18}
    rig.say(*[call_text("calculator", expression="18")] * example["MAX_TURNS"], "18 " * 20)
    assert await example["solve"](task | config(rig)) == {"reward": 0, "answer": ""}
    assert len(rig.ledger) == example["MAX_TURNS"]
    assert await example["solve"](task | config(rig, "s2", max_tokens=5)) == {"reward": 0, "answer": ""}
    with pytest.raises(ValueError, match="must be a number"):
        await example["solve"]({"prompt": "How much?"} | config(rig))


@pytest.mark.parametrize("expression", ["abs(1)", "'a' * 3", "9 ** 9 ** 9", "1 / 0", "2 +", "(-8) ** 0.5"])
def test_the_calculator_does_only_arithmetic(example, expression):
    assert example["calculator"](expression).startswith("error: ")
