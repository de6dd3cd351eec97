"""Tests several task sets in one run: how they are named, loaded, graded, reported and compared."""

import json
from pathlib import Path

import pytest

import rolltap
from rolltap.api.training import _groups
from rolltap.errors import SetupError
from rolltap.rollouts.attempts import RolloutSummary
from rolltap.rollouts.report import summarize_rollouts
from rolltap.tasks.harbor import FOLDER_FIELD
from rolltap.tasks.loading import load_tasks, training_tasks
from rolltap.tasks.mixing import load_sets, training_sets
from rolltap.tasks.sources import weighted_sources
from rolltap.tasks.task import by_set
from tests.support.commands import invoke
from tests.support.provider import provider
from tests.tasks.test_benchmarks import publish  # noqa: F401

real = pytest.mark.real


def sums(count, first=0):
    return [
        {"id": n, "question": f"What is {n} plus 1?", "answer": n + 1} for n in range(first, first + count)
    ]


def cities(count):
    return [{"id": n, "question": f"Which city is number {n}?", "answer": "Oslo"} for n in range(count)]


def write(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("sums.jsonl", sums(2))
    write("cities.jsonl", cities(6))


@pytest.fixture
def served():
    """Serve a model that always gives `served.says`."""
    with provider(lambda body: server.says) as server:
        server.says = "Oslo"
        server.flags = ["--model", "policy", "--base-url", server.url]
        server.settings = {"model": "policy", "base_url": server.url}
        yield server


@pytest.mark.parametrize(
    ("text", "source", "weight"),
    [
        ("gsm8k=2", "gsm8k", 2),
        ("tasks.jsonl = .5", "tasks.jsonl", 0.5),
        ("lr=2", "lr=2", 1),
        ("lr=2=3", "lr=2", 3),
        ("lr=2/tasks.csv", "lr=2/tasks.csv", 1),
        ("gym/gcd=2", "gym/gcd", 2),
        ("gym/gcd:max_value=50", "gym/gcd:max_value=50", 1),
        ("gym/gcd:min_value=2,max_value=50=3", "gym/gcd:min_value=2,max_value=50", 3),
        ("harbor:terminal-bench@2.0=2", "harbor:terminal-bench@2.0", 2),
        ("verifiers:wordle=2", "verifiers:wordle", 2),
        ("openenv:http://localhost:8000=2", "openenv:http://localhost:8000", 2),
        ("openenv:http://localhost/?a=1&b=2", "openenv:http://localhost/?a=1&b=2", 1),
    ],
)
def test_a_weight_is_told_from_an_option_and_from_a_path(text, source, weight):
    Path("lr=2").mkdir()
    assert weighted_sources(text) == [(source, weight)]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["sums.jsonl=0", "cities.jsonl"], "weight of sums.jsonl is 0"),
        ({"sums.jsonl": -1, "cities.jsonl": 1}, "above 0"),
        (["sums.jsonl=nan", "cities.jsonl"], "above 0"),
        (["sums.jsonl=2,5", "cities.jsonl"], "is not a number"),
        (["gsm8k=two"], "is not a number"),
        (["sums.jsonl", "./sums.jsonl=2"], "sums.jsonl is given twice"),
        (["sums.jsonl", "missing.csv"], "Cannot read missing.csv"),
    ],
)
def test_a_wrong_mix_is_refused(sources, message):
    with pytest.raises(SetupError, match=message):
        load_sets(sources)


def test_harbor_tasks_do_not_mix_with_others():
    with pytest.raises(SetupError, match=r"sums.jsonl, line 1 is no Harbor task"):
        load_sets(["sums.jsonl", [{FOLDER_FIELD: "a"}]])


def test_one_set_is_loaded_as_it_is_alone():
    assert load_sets(["sums.jsonl=3"]) == load_sets({"sums.jsonl": 1}) == load_tasks("sums.jsonl")
    assert training_sets(["cities.jsonl"], None, 2, None, 0) == training_tasks(
        "cities.jsonl", None, 2, None, 0
    )


def test_sets_with_the_same_name_and_ids_are_told_apart():
    mixed = load_sets(
        [write("a/t.jsonl", sums(2)), (Path(write("b/t.jsonl", sums(2))), 2), sums(2), sums(2)], limit=1
    )
    assert [task.id for task in mixed.tasks] == ["a/t.jsonl/0", "b/t.jsonl/0", "tasks-3/0", "tasks-4/0"]
    assert mixed.name == "a/t.jsonl b/t.jsonl=2 tasks-3 tasks-4"
    assert mixed.tasks[-1].origin == "tasks-4, task 1"


def test_each_set_holds_out_its_own_tasks_and_no_other_set_trains_them(caplog):
    plain = [
        {"question": f"A shelf has {n} jars, and gets one more. How many now?", "answer": n + 1}
        for n in range(30)
    ]
    # These are the same tasks as verl's files have them.
    reworded = [
        {
            "prompt": [{"role": "user", "content": f"{row['question']} Think, and answer after ####."}],
            "reward_model": {"ground_truth": str(row["answer"])},
        }
        for row in plain
    ]
    train, validation = training_sets([plain, reworded], None, None, None, 0)

    def jars(tasks):
        return {json.dumps(task.fields).split("shelf has ")[1].split()[0] for task in tasks.tasks}

    assert [len(tasks) for tasks in by_set(validation.tasks).values()] == [3, 3]
    assert jars(train).isdisjoint(jars(validation))
    assert len(train.tasks) == 2 * (30 - len(jars(validation))) < 54
    assert "tasks of tasks are also validation tasks" in caplog.text


def test_a_question_that_different_tasks_share_does_not_make_them_copies():
    def bugs(*numbers):
        return [{"prompt": "Fix the bug.", "repository": f"r{n}"} for n in numbers]

    train, _ = training_sets([bugs(1, 2, 3), sums(2)], bugs(3, 4), None, None, 0)
    assert [task.fields.get("repository") for task in train.tasks] == ["r1", "r2", None, None]
    with pytest.raises(SetupError, match="Every task of sums is held out"):
        training_sets(["sums.jsonl", "cities.jsonl"], sums(3), None, None, 0)


def test_a_single_set_does_not_train_a_validation_task_that_it_has_in_another_shape():
    question = "A shelf has {} jars, and gets one more. How many now?".format
    rows = [
        {"question": question(n), "answer": n + 1, "solution": working}
        for n in range(3)
        for working in ("Count.", "Add.")
    ]
    held = {
        "prompt": [{"role": "user", "content": f"{question(1)} Answer after ####."}],
        "reward_model": {"ground_truth": "2"},
    }
    train, _ = training_sets(rows, [held], None, None, 0)
    assert [task.fields["answer"] for task in train.tasks] == [1, 1, 3, 3]


def test_a_shared_question_and_answer_do_not_make_different_tasks_copies():
    def reviews(*texts):
        return [{"prompt": "Is the review positive?", "review": text, "answer": "yes"} for text in texts]

    train, _ = training_sets(reviews("Good", "Fine", "Great"), reviews("Great"), None, None, 0)
    assert [task.fields["review"] for task in train.tasks] == ["Good", "Fine"]


def test_tasks_that_differ_only_in_a_hidden_field_are_not_copies():
    def games(*words):
        return [{"prompt": "Guess the word.", "data": {"answer": word}} for word in words]

    train, _ = training_sets(games("oak", "elm", "ash"), games("ash"), None, None, 0)
    assert [task.fields["data"]["answer"] for task in train.tasks] == ["oak", "elm"]


def test_one_training_set_keeps_its_ids_beside_several_for_validation():
    train, validation = training_sets(sums(3, first=10), ["sums.jsonl=2", "cities.jsonl"], 2, None, 0)
    assert train.tasks == load_tasks(sums(3, first=10)).tasks
    assert [task.id for task in validation.tasks] == ["sums/0", "sums/1", "cities/0", "cities/1"]
    assert train.grader == "fitting"


def test_a_step_takes_no_more_of_a_set_than_it_has():
    tasks = load_sets(["sums.jsonl", "cities.jsonl=2"])
    assert [_groups(32, tasks, False), _groups(4, tasks, False), _groups(6, tasks, True)] == [6, 4, 6]
    with pytest.raises(SetupError, match=r"2.33 tasks of sums, which has 2 .* Lower --groups to 6"):
        _groups(7, tasks, True)


def test_pass_hat_k_is_the_share_of_subsets_that_all_pass():
    rewards = {"a": [1, 1, 1, 0], "b": [1, 1, 1, 1], "c": [0.5, 0, 0, 1]}
    report = summarize_rollouts(
        [RolloutSummary("s", name, 0, "completed", reward) for name in rewards for reward in rewards[name]]
    )
    assert report.pass_hat_k == pytest.approx({1: 2 / 3, 2: (3 / 6 + 1 + 0) / 3, 4: 1 / 3})


def test_an_excluded_set_shows_in_its_own_figures_and_in_the_mean_with_exclusions():
    tasks = load_sets(["sums.jsonl=3", "cities.jsonl"]).tasks
    rollouts = [
        RolloutSummary("s", task.id, 0, *(("excluded",) if task.set.name == "sums" else ("completed", 1.0)))
        for task in tasks
    ]
    report = summarize_rollouts(rollouts, tasks=tasks)
    assert (report.sets["sums"].mean_reward, report.sets["sums"].excluded) == (None, 2)
    assert report.mean_reward_with_exclusions == pytest.approx(0.25)


@real
def test_each_set_counts_by_its_weight_and_has_its_line(served):
    lines = invoke("eval", "sums.jsonl=3", "cities.jsonl", "--attempts", 2, *served.flags)
    shown = " ".join(lines.split())
    assert "mean reward 0.250 " in shown and "pass^2 0.250" in shown
    assert "set sums 0.000 " in shown and "75% of the weight, 4 scored of 4, graded by math" in shown
    assert "set cities 1.000 " in shown and "25% of the weight, 12 scored of 12, graded by exact" in shown


@real
@pytest.mark.parametrize(
    "tasks", ['["sums.jsonl=3", "cities.jsonl"]', '{"sums.jsonl" = 3, "cities.jsonl" = 1}']
)
def test_a_projects_file_lists_sets_and_json_has_each_set_and_task(served, tasks):
    Path("rolltap.toml").write_text(f"tasks = {tasks}\n")
    output = invoke("eval", "--json", *served.flags)
    report = json.loads(output[output.index('{"run_id"') :])
    assert {name: (part["weight"], part["mean_reward"]) for name, part in report["sets"].items()} == {
        "sums": (3, 0),
        "cities": (1, 1),
    }
    first, *_, last = report["results"]
    assert (first["task_id"], first["set"], first["mean_reward"]) == ("sums/0", "sums", 0)
    assert [(rollout["status"], rollout["reward"]) for rollout in last["rollouts"]] == [("completed", 1)]
    assert "Scored 8 rollouts" in invoke("score", "rolltap-store", "--evaluator", "exact")


@real
def test_a_benchmark_keeps_its_grader_in_a_mix_and_when_it_is_scored_again(served, publish):  # noqa: F811
    context = {"title": ["Sky"], "sentences": [["It is grey."]]}
    publish("hotpotqa", [{"question": "Where?", "answer": "Oslo harbour", "context": context}])
    # A file would be refused for this answer, which a spreadsheet may have mangled.
    publish("math-500", [{"problem": "Which bits?", "answer": "0011"}])
    report = rolltap.evaluate(["hotpotqa", "math-500", "cities.jsonl"], **served.settings)
    assert {name: (part.graders, part.mean_reward) for name, part in report.sets.items()} == {
        "hotpotqa": ({"f1": 1}, pytest.approx(2 / 3)),
        "math-500": ({"math": 1}, 0),
        "cities": ({"exact": 6}, 1),
    }
    assert not report.problems
    assert invoke("score", "rolltap-store", "--evaluator", "fitting").strip().endswith("and 0 changed.")
    write("bits.jsonl", [{"question": "Q?", "answer": "0011"}, {"question": "R?", "answer": 2}])
    with pytest.raises(SetupError, match=r"bits.jsonl, line 1: .*begins with a zero"):
        rolltap.evaluate(["hotpotqa", "bits.jsonl"], **served.settings)


@real
def test_runs_are_compared_by_set_and_with_a_run_of_one_set(served):
    before = rolltap.evaluate({"sums.jsonl": 3, "cities.jsonl": 1}, **served.settings)
    served.says = "1"
    after = rolltap.evaluate(["sums.jsonl", "cities.jsonl"], **served.settings)
    comparison = rolltap.compare(before, after)
    assert (comparison.mean_a, comparison.mean_b) == pytest.approx((0.25, 0.375))
    assert {name: part.difference for name, part in comparison.sets.items()} == {"sums": 0.5, "cities": -1}
    assert "  sums  0.000 -> 0.500  +0.500" in invoke("compare", before.run_id, after.run_id)
    alone = rolltap.compare(rolltap.evaluate("cities.jsonl", **served.settings), before)
    assert (alone.tasks, alone.difference, alone.only_in_b) == (6, 1, 2)


@real
def test_a_run_resumes_only_with_the_same_weights(served):
    first = rolltap.evaluate(["sums.jsonl=2", "cities.jsonl"], run_id="mix", **served.settings)
    again = rolltap.evaluate({"sums.jsonl": 2, "cities.jsonl": 1}, run_id="mix", **served.settings)
    assert (again.mean_reward, len(served.requests)) == (first.mean_reward, 8)
    with pytest.raises(SetupError, match="differs in the sets' weights"):
        rolltap.evaluate(["sums.jsonl=3", "cities.jsonl"], run_id="mix", **served.settings)


@real
@pytest.mark.parametrize("backend", ["verl", "slime"])
def test_a_trainer_that_draws_its_own_tasks_refuses_several_sets(backend):
    with pytest.raises(SetupError, match=f"{backend} draws its own tasks"):
        invoke("train", "sums.jsonl", "cities.jsonl", "--model", "m", "--backend", backend, "--dry-run")
