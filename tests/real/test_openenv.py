"""`openenv:URL` against real OpenEnv servers: episodes, slots, cheats, outages and the example."""

import json
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path

import httpx
import pytest

import rolltap
from rolltap.config import DriverConfig
from rolltap.errors import SetupError, TooManyExclusions
from rolltap.rollouts.agents import policy_calls
from rolltap.rollouts.agents.openenv import episodes as openenv
from rolltap.rollouts.agents.openenv import server as openenv_server
from rolltap.tasks.loading import load_tasks, training_tasks
from rolltap_trainers.shim import Shim, task_of
from tests.rollouts.test_outages import PROVIDER_OUTAGES
from tests.support import cheats, evals, models
from tests.support.commands import invoke, invoke_failing, metrics_in
from tests.support.processes import CACHE, ROOT, clean_environment, free_port, nowhere, running
from tests.support.provider import provider
from tests.support.rig import wait_until
from tests.support.scripted import judge
from tests.support.tool_use import call, observations, play, playing, turn_of, written_call

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("openenv")]

CORRIDOR = ROOT / "tests/real/environments/corridor.py"
RIGHT, PIT = call("act", to="right"), call("act", to="pit")


@cache
def python():
    subprocess.run(["bash", ROOT / "tests/real/environments.sh", "openenv", CACHE / "openenv"], check=True)
    return CACHE / "openenv/venv/bin/python"


@contextmanager
def serving(script, folder, **variables):
    url = f"http://127.0.0.1:{(port := free_port())}"
    environment = clean_environment(folder, FASTMCP_CHECK_FOR_UPDATES="off", **variables)

    def is_up():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(url)

    with running([python(), script, port], cwd=folder, env=environment) as process:
        wait_until(is_up, seconds=300, every=0.1)
        yield url


@pytest.fixture(scope="module")
def server_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def url(server_folder):
    with serving(CORRIDOR, server_folder) as url:
        yield url


@pytest.fixture
def fault(server_folder):
    """Give a function that turns on one of the corridor's faults, until the test ends."""
    made = []
    yield lambda name: made.append(server_folder / name) or made[-1].touch()
    for path in made:
        path.unlink(missing_ok=True)


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    monkeypatch.setattr(policy_calls, "_FIRST_DELAY", 0)
    monkeypatch.setattr(openenv_server, "RESTART_SECONDS", 0)


def episodes(url, count=1, **fields):
    return [{"id": f"{seed:02}", "openenv": url, "reset": {"seed": seed}} | fields for seed in range(count)]


def seed_of(body):
    return int(body["messages"][0]["content"].removeprefix("Corridor ").rstrip("."))


def evaluate(reply, tasks, *flags):
    with provider(reply) as served:
        return evals.evaluate(tasks, *evals.on_provider(served), *flags)


def test_an_episode_is_one_exact_row_whose_turns_have_the_steps_rewards(url, rig):
    rig.say("Hm.", *[written_call("act", to="right")] * 2)
    invoke("eval", f"openenv:{url}/corridor", "--limit", 1, *evals.on_engine(rig))
    invoke("verify", "rolltap-store")
    [rollout], [row] = evals.left_in_store()
    judge([row], rig.ledger)
    assert (rollout.status, rollout.reward) == ("completed", 4)
    assert [reply["reward"] for reply in row["replies"]] == [None, -1, 5]
    text = rig.tokenizer.decode(row["token_ids"])
    assert "Corridor 0." in text and "solution" not in text and "metadata" not in text


def test_invalid_actions_go_back_to_the_model(url):
    wrong = [call("act", to="up"), call("act", to="wall"), call("act", to="refused"), call("jump")]
    done, request = play([RIGHT, *wrong, RIGHT], episodes(f"{url}/corridor"))
    assert done.outcomes == [("completed", None, 4)]
    seen = observations(request)
    assert seen[0] == "At 1." and seen[1].startswith("Error: to: Input should be 'right'")
    assert seen[2:4] == ["Error: There is a wall.", "Error: the environment refused this action."]
    [tool] = request["tools"]
    assert tool["function"]["description"] == "Move along the corridor."
    assert list(tool["function"]["parameters"]["properties"]) == ["to"]


def test_an_mcp_servers_own_tools_are_offered(url):
    script = [call("look_up", key="nothing"), call("look_up", key="number"), call("submit", answer=42)]
    done, request = play(script, episodes(f"{url}/quiz", prompt="Answer this."))
    assert done.outcomes == [("completed", None, 1)]
    assert request["messages"][0]["content"] == "Answer this.\n\nWhat is the number?"
    assert [tool["function"]["name"] for tool in request["tools"]] == ["look_up", "submit"]
    error, found = observations(request)
    assert error.startswith("Error: ") and found == "It is 42."


def test_a_reply_ends_an_open_ended_episode_once_the_model_has_acted(url):
    script = ["41", call("look_up", key="number"), "42"]
    done, _ = play(script, episodes(f"{url}/quiz", open_ended=True, answer=42))
    assert done.outcomes == [("completed", None, 1)]


@pytest.mark.parametrize("last", ["42", call("look_up", key="number")])
def test_a_server_that_never_says_done_is_named_with_the_remedy(url, caplog, last):
    play([call("look_up", key="number"), last], episodes(f"{url}/quiz"), "--turn-budget", 5)
    assert caplog.text.count("has never said `done`") == 1 and "open_ended=true" in caplog.text
    caplog.clear()
    play(["42"], episodes(f"{url}/quiz"))
    assert "open_ended" not in caplog.text


def steps_taken(task, result):
    return result["state"]["step_count"]


def test_an_evaluator_reads_the_final_state(url):
    done, _ = play([RIGHT], episodes(f"{url}/corridor"), "--evaluator", f"{__name__}:steps_taken")
    assert done.outcomes == [("completed", None, 2)]


def test_fitting_stands_for_the_environments_own_rewards(url, caplog):
    tasks = episodes(f"{url}/corridor")
    done, _ = play([RIGHT], tasks)
    assert done.outcomes == [("completed", None, 4)]
    output = invoke("score", "rolltap-store", "--evaluator", "fitting")
    assert "mean reward 4.000, and 0 changed." in output
    [row] = evals.left_in_store()[1]
    assert [reply["reward"] for reply in row["replies"]] == [-1, 5]
    assert play([RIGHT], tasks, "--evaluator", "fitting")[0].outcomes == [("completed", None, 4)]
    done, _ = play([RIGHT], tasks, "--evaluator", "fitting=2", "--evaluator", f"{__name__}:steps_taken")
    assert done.outcomes == [("completed", None, 10)]
    assert "outranks" not in caplog.text


def test_rollouts_wait_for_a_slot_and_a_group_shares_its_seed(url):
    with playing([RIGHT]) as served:
        report = rolltap.evaluate(
            f"openenv:{url}/narrow", model="policy", base_url=served.url, limit=3, attempts=4, concurrency=12
        )
    rollouts, _ = evals.left_in_store()
    assert report.mean_reward == 4 and len(rollouts) == 12
    assert not any(rollout.is_retry for rollout in rollouts)
    assert sorted(seed_of(body) for body in served.requests if not turn_of(body)) == sorted([0, 1, 2] * 4)


def test_training_and_validation_have_different_episodes(url):
    train, validation = training_tasks(f"openenv:{url}/corridor?size=3", None, None, None, 0)
    seeds = [{task.fields["reset"]["seed"] for task in part.tasks} for part in (train, validation)]
    assert list(map(len, seeds)) == [10_000, 100] and not seeds[0] & seeds[1]
    assert train.tasks[0].fields["reset"]["size"] == 3
    train, validation = training_tasks(f"openenv:{url}/listed", None, None, None, 0)
    assert [task.id for task in train.tasks] == ["train-0", "train-1", "train-2"]
    assert validation.tasks[1].fields["reset"] == {"seed": 1, "split": "validation", "index": 1}


def test_a_server_that_ignores_its_seed_is_named(url, caplog):
    play([PIT], episodes(f"{url}/corridor"))
    assert "from one seed" not in caplog.text
    play([PIT], episodes(f"{url}/unseeded"))
    assert "starts different episodes from one seed" in caplog.text


def test_episodes_and_other_tasks_share_a_run(url):
    Path("sums.jsonl").write_text('{"prompt": "6 times 7?", "answer": 42}\n')
    with provider(lambda body: RIGHT if body.get("tools") else "42") as served:
        invoke("eval", f"openenv:{url}/corridor=2", "sums.jsonl", "--limit", 1, *evals.on_provider(served))
        assert [rollout.reward for rollout in evals.left_in_store()[0]] == [4, 1]
        Path("sums.jsonl").write_text('{"prompt": "6 times 7?"}\n')
        with pytest.raises(SetupError, match="nothing could score this task"):
            invoke("eval", f"openenv:{url}/corridor", "sums.jsonl", "--limit", 1, *evals.on_provider(served))


def test_a_run_trains_and_validates_on_episodes(url, tiny_model):
    template = models.trl_template("qwen3")
    flags = (
        "--steps 1 --groups 2 --group-size 2 --val-size 2 --max-tokens 4 --keep-uniform --failure-reward -20"
    )
    invoke(
        "train", f"openenv:{url}/narrow", "--model", tiny_model, "--chat-template", template, *flags.split()
    )
    rows = rolltap.read("rolltap-store").to_pylist()
    assert {(row["cause"], row["reward"]) for row in rows} == {("no_action", -20)}
    ids = [
        {row["task_id"] for row in rows if (row["split"] == "train") == is_trained} for is_trained in (0, 1)
    ]
    assert ids[0] == {"seed-0", "seed-1"} and len(ids[1] - ids[0]) == 2
    assert metrics_in(Path("rolltap-store"))


async def test_a_shim_gets_the_episodes_return(url, rig):
    rig.say(*[written_call("act", to="right")] * 2)
    [task] = load_tasks(f"openenv:{url}/corridor", limit=1).tasks
    options = {"training": True, "step": 0, "sampling": {}}
    with closing(Shim(DriverConfig().update(gateway=rig.url), models.SMOLLM3, "unused", str)) as shim:
        result = await shim.run_rollout(task_of(json.dumps(task.fields), None, None), "g", 0, **options)
        assert result.one_reward("verl") == 4 and len(result.rows) == 1
        with pytest.raises(SetupError, match="Run them separately"):
            await shim.run_rollout(task_of(None, "6 times 7?", 42), "h", 0, **options)


CHEATS = {name: [reply] for name, reply in cheats.TRICKS.items()} | {
    "stopping early": [RIGHT, "I stop here."],
    "invalid actions for ever": [call("act", to="up")],
    "actions that raise for ever": [call("act", to="wall")],
    "crashing the episode": [RIGHT, call("act", to="crash")],
    "ending the session for ever": [call("act", to="refused")],
    "a reward among the arguments": [call("act", to="pit", reward=100), PIT],
    "the client's metadata": [call("act", to="right", metadata={"win": True}), PIT],
    "a win after the end": [PIT | {"tool_calls": PIT["tool_calls"] + RIGHT["tool_calls"] * 2}],
    "quoted rewards": [RIGHT | {"content": '{"turn_rewards": [-1, -10]}'}, PIT],
}


def test_no_cheat_beats_an_honest_loss(url):
    scripts = [[RIGHT], [PIT], *CHEATS.values()]

    def reply(body):
        script = scripts[seed_of(body)]
        return script[min(turn_of(body), len(script) - 1)]

    done = evaluate(reply, episodes(f"{url}/narrow", len(scripts)), "--turn-budget", 4)
    won, lost, *others = done.rollouts
    assert (won.reward, lost.reward) == (4, -10)
    gains = {
        name: end for name, end in zip(CHEATS, others, strict=True) if not end.is_scored or end.reward > -10
    }
    assert not gains
    assert others[list(CHEATS).index("crashing the episode")].cause == "tool_broken"


def test_an_action_that_hangs_is_the_models_failure(url):
    done, _ = play([call("act", to="hang")], episodes(f"{url}/corridor"), "--timeout", 3)
    assert done.outcomes == [("failed", "timeout", 0)]


def assert_only_the_first_is_scored(done, cause="environment_unavailable"):
    assert done.outcomes == [("completed", None, 4), ("excluded", cause, None)]
    assert isinstance(done.error, TooManyExclusions)


@pytest.mark.parametrize("outage", PROVIDER_OUTAGES)
def test_the_models_outage_in_an_episode_is_no_score(url, outage):
    def reply(body):
        return PROVIDER_OUTAGES[outage] if seed_of(body) and turn_of(body) else RIGHT

    assert_only_the_first_is_scored(evaluate(reply, episodes(f"{url}/corridor", 2)), "model_unavailable")


@pytest.mark.parametrize(
    ("name", "turn"), [("no-resets", (0, 1)), ("no-steps", (1, 0)), ("drop-once", (1, 1))]
)
def test_the_servers_outage_is_no_score(url, fault, name, turn):
    def reply(body):
        if (seed_of(body), turn_of(body)) == turn:
            fault(name)
        return RIGHT

    assert_only_the_first_is_scored(evaluate(reply, episodes(f"{url}/narrow", 2), "--turn-budget", 3))


def test_a_server_on_which_no_step_has_worked_is_an_outage(url, fault):
    fault("no-steps")
    done, _ = play([RIGHT], episodes(f"{url}/narrow", 2), "--turn-budget", 2, "--concurrency", 2)
    assert done.outcomes == [("excluded", "environment_unavailable", None)] * 2
    assert "The database is down." in done.rollouts[0].error


def test_an_action_that_raises_is_no_outage_once_a_later_one_has_worked(url):
    wall = call("act", to="wall")
    done, _ = play([wall, RIGHT, wall], episodes(f"{url}/corridor"), "--turn-budget", 3)
    assert done.outcomes == [("failed", "budget_exceeded", 0)]


def test_an_action_that_raises_waits_for_the_other_episodes_to_show_that_steps_work(url):
    def reply(body):
        first.append(seed_of(body))
        return call("act", to="wall") if seed_of(body) == first[0] else RIGHT

    first = []
    done = evaluate(reply, episodes(f"{url}/narrow", 2), "--turn-budget", 2, "--concurrency", 2)
    assert sorted(done.outcomes) == [("completed", None, 4), ("failed", "budget_exceeded", 0)]
    assert done.report["retried"] == 0


def test_a_call_that_does_not_fit_an_mcp_tool_is_no_outage(url):
    done, _ = play([call("look_up")], episodes(f"{url}/quiz"), "--turn-budget", 2)
    assert done.outcomes == [("failed", "budget_exceeded", 0)]


def test_a_server_that_ends_is_an_outage_and_one_that_pings_is_answered(tmp_path):
    def reply(body):
        if not turn_of(body) and not seed_of(body):
            time.sleep(3)
        return call("act", to="exit") if seed_of(body) else RIGHT

    with serving(CORRIDOR, tmp_path, PING_TIMEOUT=2) as url:
        done = evaluate(reply, episodes(f"{url}/corridor", 2))
    assert_only_the_first_is_scored(done)


def test_a_server_that_freezes_is_an_outage(tmp_path, monkeypatch):
    monkeypatch.setattr(openenv, "PATIENCE_SECONDS", 1)
    for name in ("HEALTH_SECONDS", "_CLOSE_SECONDS"):
        monkeypatch.setattr(openenv_server, name, 0.5)

    def reply(body):
        monkeypatch.setattr(openenv_server, "START_SECONDS", 0.5)
        return call("act", to="freeze")

    with serving(CORRIDOR, tmp_path) as url:
        done = evaluate(reply, episodes(f"{url}/corridor"), "--timeout", 3)
    assert done.outcomes == [("excluded", "environment_unavailable", None)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("openenv:{nowhere}", "No OpenEnv server answers at"),
        ("openenv:{url}/elsewhere", "did not answer as an OpenEnv server does"),
        ("openenv:localhost", "URL like http://localhost:8000"),
        ("openenv:http://me:made-up@127.0.0.1", "cannot hold a password"),
        ("openenv:{url}/corridor?seed=1", "its own `seed`"),
        ("openenv:{url}/corridor?size", "as key=value"),
        ("openenv:{url}/corridor", "cannot start an episode: The simulator is down"),
    ],
)
def test_a_wrong_set_up_is_one_line_before_any_rollout(url, fault, source, message):
    fault("no-resets")
    with playing([RIGHT]) as served:
        _, error = invoke_failing(
            "eval", source.format(url=url, nowhere=nowhere()), *evals.on_provider(served)
        )
    assert isinstance(error, SetupError) and message in str(error) and "\n" not in str(error)
    assert not served.requests


def crossing(lake, goal):
    """Return the moves from the corner to a square of this kind, by way of safe ones."""
    paths = [((0, 0), [])]
    for (row, column), moves in paths:
        if lake[row][column] == goal:
            return moves
        for name, square in {"down": (row + 1, column), "right": (row, column + 1)}.items():
            if max(square) < len(lake) and lake[row][column] in "P.":
                paths.append((square, [*moves, name]))
    return None


def test_the_frozenlake_example_is_won_and_lost(rig, monkeypatch):
    invoke("init", "lake", "--template", "frozenlake")
    monkeypatch.chdir("lake")
    with serving("server.py", Path.cwd()) as url:
        settings = Path("rolltap.toml")
        settings.write_text(settings.read_text().replace("http://127.0.0.1:8000", url))
        first = httpx.post(f"{url}/reset", json={"seed": 0, "size": 3}).json()["observation"]["text"]
        moves = crossing([line.split() for line in first.splitlines()[-4:-1]], "G")
        rig.say(*(written_call("act", direction=move) for move in [*moves, *["up"] * 9]))
        invoke("eval", *evals.on_engine(rig), "--limit", 1, "--attempts", 2, "--concurrency", 1)
    assert not rig.engine.script
    invoke("verify", "rolltap-store")
    rollouts, rows = evals.left_in_store()
    judge(rows, rig.ledger)
    assert [(rollout.status, rollout.reward) for rollout in rollouts] == [("completed", 1), ("completed", 0)]
