"""The manual's examples and links. Those of docs/clients.md are run by tests/clients."""

import ast
import inspect
import json
import re
import shlex

import grimp
import httpx
import pytest
import typer
from starlette.testclient import TestClient

import rolltap
from rolltap.api.given import Given
from rolltap.cli import app
from rolltap.config import DriverConfig
from rolltap.utils.settings import UsedBy
from tests.support import models
from tests.support.commands import invoke
from tests.support.processes import ROOT, run_cli
from tests.support.rig import WEIGH, user
from tests.support.vision import expand_as_qwen, noise

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rolltap-store").symlink_to("store")


async def run(rig, code, **names):
    """Run an example against this rig, in place of the addresses and the model that it names."""
    ours = {
        "http://127.0.0.1:8100": rig.url,
        "http://127.0.0.1:30000": rig.engine.url,
        "Qwen/Qwen3-0.6B": models.SMOLLM3,
    }
    for documented, actual in ours.items():
        code = code.replace(documented, actual)
    names["rolltap"] = rolltap
    if inspect.isawaitable(
        running := eval(compile(code, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    ):
        await running
    return names


async def test_from_the_readme_to_reading_shards(rig, here, capsys):
    rig.say("7")
    await run(rig, blocks("README.md", "python")[0])
    assert "reward: [[1]]" in capsys.readouterr().out
    assert (await run(rig, blocks("docs/shards.md", "python")[0]))["rows"].num_rows == 1
    following = blocks("docs/python.md", "python")[1].replace("    ...", "    break")
    assert (await run(rig, following))["rows"].num_rows == 1


async def test_the_first_tutorial(rig, here, capsys):
    rig.say("Paris.", "Rome.")
    await run(rig, blocks("docs/tutorials/record.md", "python")[0])
    assert "reward: 1.0 turns: 2" in capsys.readouterr().out


async def test_the_apps_tutorial(make_rig, here, monkeypatch):
    monkeypatch.setenv("APP", "the-app")
    monkeypatch.setenv("ADMIN", "the-admin")
    rig = make_rig(admin_key="the-admin", app_key="the-app")
    rig.say(*["7"] * 10)
    await run(rig, blocks("docs/tutorials/app.md", "python")[0].replace("range(1000)", "range(10)"))
    rig.stop()
    assert rolltap.read(rig.store)["ratings"].to_pylist() == [[0]] * 10
    assert "Forgot 1 conversation" in invoke(
        *shlex.split(blocks("docs/tutorials/app.md", "sh")[-1].splitlines()[-1])[1:]
    )


def test_the_second_tutorial(rig, here, tmp_path):
    write_tasks, agent = blocks("docs/tutorials/evaluate.md", "python")
    exec(write_tasks, {})
    (tmp_path / "tutorial.py").write_text(agent)
    answer = json.loads((tmp_path / "tasks.jsonl").read_text().splitlines()[0])["answer"]
    rig.say(str(answer), f"{answer} wins.", "0")
    flags = f"--agent tutorial.py:solve --gateway {rig.url} --limit 1 --attempts 3 --store runs --json"
    report = json.loads(invoke("eval", "tasks.jsonl", *flags.split()).splitlines()[-1])
    assert report["mean_reward"] == pytest.approx((1 + 0.25 + 0) / 3)


@pytest.mark.real
def test_the_python_tutorial(here, tiny_model):
    tasks, functions, *steps = blocks("docs/tutorial.md", "python")
    names = {}
    exec(tasks + functions, names)
    is_right = names["first_number_is_right"]
    rewards = [is_right({"larger": 64}, reply) for reply in ("64 is.", "31 < 64", "No.")]
    assert rewards == [True, False, False]

    # A random model is never right, and a reward that never varies would train nothing.
    names["settings"]["evaluator"] = lambda task, result: len(result) / 100
    names["model"] = tiny_model
    exec(re.sub(r"steps=\d+", "steps=2", "".join(steps)), names)

    before, trained, after, comparison = (names[name] for name in ("before", "run", "after", "comparison"))
    assert [line["step"] for line in trained.metrics if line.get("rows")] == [0, 1]
    assert [line["step"] for line in trained.metrics if "val_reward" in line] == [0, 2]
    assert (before.scored, after.scored, comparison.tasks) == (50, 50, 50)
    assert comparison.difference == pytest.approx(after.mean_reward - before.mean_reward)
    # The replies are greedy, so only new weights can change them.
    assert comparison.changed
    seen_in_training = set(rolltap.read("rolltap-store", run_id=trained.id)["task_id"].to_pylist())
    assert seen_in_training and not seen_in_training & {result.task_id for result in after.results}


async def test_evaluating_from_python(rig, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rig.say("42", "42")
    await run(rig, blocks("docs/python.md", "python")[0])
    assert "1.0 [{'answer': '42'}, {'answer': '42'}]" in capsys.readouterr().out


def test_the_project_file(here, tmp_path):
    (tmp_path / "rolltap.toml").write_text(blocks("docs/rollouts.md", "toml")[0])
    shared = {"model": "Qwen/Qwen3-0.6B", "max_tokens": 512}
    assert Given("eval", {}).values == shared | {"attempts": 4, "temperature": 0.6}
    assert Given("train", {}).values == shared | {"steps": 200}


def test_the_manual_has_each_exported_name_and_no_other():
    text = "".join(page.read_text() for page in PAGES)
    names = set(re.findall(r"(?<![\w/.+-])rolltap\.(\w+)", text)) - {"toml"}
    assert names == set(rolltap.__all__)


def test_every_key_of_the_shims_is_listed():
    section = (ROOT / "docs/training.md").read_text().split("## The shims' keys")[1].split("\n## ")[0]
    keys = {setting.name for setting in DriverConfig().settings(UsedBy.SHIM)}
    assert keys <= set(re.findall(r"`(\w+)`", section))


def test_the_architecture_page_names_files_that_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    folders = [ROOT, ROOT / "gateway/rolltap", ROOT / "trainers/rolltap_trainers"]
    assert len(paths) > 50
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []


async def test_an_embedded_gateway(rig, here):
    async def run_my_agent(base_url, api_key):
        async with httpx.AsyncClient() as http:
            await http.post(f"{base_url}/chat/completions", json={"messages": [user("Hello.")]})
        return 0.5

    rig.say("Hi.")
    names = await run(rig, blocks("docs/python.md", "python")[2], run_my_agent=run_my_agent)
    assert names["rows"]["reward"].to_pylist() == [0.5]


def test_an_agent_and_an_evaluator(rig, here, tmp_path):
    (tmp_path / "documented.py").write_text(
        blocks("docs/rollouts.md", "python")[0] + blocks("docs/graders.md", "python")[0]
    )
    (tmp_path / "tasks.jsonl").write_text('{"question": "Where?", "url": "a.example"}')
    rig.say("At a.example.", "Nowhere.")
    flags = "--agent documented.py:solve --evaluator documented.py:cites_source --attempts 2 --store runs"
    assert re.search(
        r"mean reward +0.500", invoke("eval", "tasks.jsonl", "--gateway", rig.url, *flags.split())
    )


def test_an_unchanged_client(rig, here, tmp_path):
    (tmp_path / "unchanged.py").write_text(blocks("docs/rollouts.md", "python")[1])
    (tmp_path / "tasks.jsonl").write_text('{"question": "6 x 7?", "answer": "42"}')
    rig.say("42")
    done = run_cli("eval", "tasks.jsonl", "--gateway", rig.url, "--agent", "unchanged.py:solve", "--json")
    assert json.loads(done.stdout)["mean_reward"] == 1


async def test_joining_late_rewards_without_rolltap(rig, here):
    rig.say("Hi.")
    rig.chat([user("Hello.")])
    rig.finish(reward=0)
    for reward in (2, 1):
        rig.http.post("/sessions/s1/reward", json={"reward": reward}).raise_for_status()
    names = await run(rig, "".join(blocks("docs/shards.md", "python")))
    assert [row["reward"] for row in names["joined"]] == [1]


@pytest.mark.parametrize("name", ["careful", "each_solver", "shortest"])
def test_the_evaluators_of_the_rewards_page(rig, here, tmp_path, name):
    (tmp_path / f"{name}.py").write_text("\n".join(blocks("docs/rewards.md", "python")))
    (tmp_path / "tasks.jsonl").write_text('{"question": "6 x 7?", "answer": "42"}')
    rig.say("42", "Seven.")
    flags = f"--gateway {rig.url} --evaluator {name}.py:{name} --attempts 2 --store runs --json"
    assert json.loads(invoke("eval", "tasks.jsonl", *flags.split()).splitlines()[-1])["mean_reward"] == 0.5


async def test_selecting_rows(rig, here):
    for name, reward in (("s1", 0), ("s2", 1)):
        rig.open(name, run_id="r1", group_id="g")
        rig.say("Hi.")
        rig.chat([user("Hello.")], name)
        rig.finish(name, reward=reward)
    names = await run(rig, blocks("docs/training.md", "python")[0])
    assert [row.advantage for row in names["selection"].rows] == [-1, 1]


async def test_the_agent_side_app(rig, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    names = await run(rig, blocks("docs/agents.md", "python")[0], __name__="example")
    rig.say("7")
    config = {"base_url": f"{rig.url}/v1", "api_key": "s1", "model_id": "m", "sampling_params": {}}
    with TestClient(names["app"]) as http:
        answer = http.post("/invocations", json={"question": "2+5?", "answer": "7", "_config": config})
    assert answer.json() == {"reward": 1}


async def test_a_format_of_ones_own(rig):
    form = (await run(rig, blocks("docs/templates.md", "python")[0]))["MINE"]
    assert form.read('weigh {"item": "pear"}', {"weigh": WEIGH}) == [("weigh", {"item": "pear"})]


async def test_an_image(make_rig, tiny_qwen, here, tmp_path):
    rig = make_rig(None, tiny_qwen)
    rig.engine.expand = expand_as_qwen(rig.tokenizer)
    (tmp_path / "chart.png").write_bytes(noise(0))
    rig.say("A chart.")
    await run(rig, blocks("docs/images.md", "python")[0])
    assert len(rig.finish("rollout-1")[0]["images"]) == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_these_flags_and_links_lead_somewhere(page):
    commands = typer.main.get_command(app).commands
    for block in blocks(page, "sh"):
        for line in re.findall(r"(?:^|\s)rolltap +([a-z].*)", block.replace("\\\n", " ")):
            name, *words = shlex.split(line.replace("[", "").replace("]", ""), comments=True)
            command = commands[name].commands[words[0]] if name == "model" else commands[name]
            known = {flag for parameter in command.params for flag in parameter.opts}
            assert {word for word in words if word.startswith("--")} <= known, line
    for block in blocks(page, "python"):
        compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                path,
                anchor,
            )


def test_no_two_files_import_each_other():
    graph = grimp.build_graph("rolltap", "rolltap_trainers", "rolltap_agent", cache_dir=None)
    imports = {
        (name, other) for name in graph.modules for other in graph.find_modules_directly_imported_by(name)
    }
    assert imports and [(name, other) for name, other in imports if (other, name) in imports] == []
