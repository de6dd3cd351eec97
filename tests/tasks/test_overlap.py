"""Which training tasks are copies of validation tasks."""

import pytest

from rolltap.tasks.loading import training_tasks
from tests.support.vision import noise, opened

PAGES = "James writes 12 pages a week. How many pages does he write a year?"
CAPITAL = "What is the capital of Australia?"
OTHER = {"question": "Something else?", "answer": "no"}


def task(question, answer=None, **more):
    return {"question": question} | ({} if answer is None else {"answer": answer}) | more


def trained(rows, held):
    tasks = training_tasks([*rows, OTHER], held, None, None, 0).train.tasks
    return [task.fields for task in tasks[:-1]]


def tool(name):
    return [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}]


@pytest.mark.parametrize(
    "copies",
    [
        [task(PAGES, "624", source="a"), task(PAGES, "624 pages", source="b")],
        [task(PAGES, "624"), task(PAGES, "624 pages"), task(PAGES, "six hundred and twenty-four")],
        [task(f"Answer briefly: {CAPITAL}", "canberra"), task(f"{CAPITAL} Be brief.", "Canberra.")],
        [{"messages": [{"role": "user", "content": [{"type": "text", "text": CAPITAL}]}], "answer": "ACT"}],
        [task(CAPITAL, "Canberra", note="checked")],
    ],
)
def test_copies_are_not_trained(copies):
    assert trained(copies, [task(PAGES, "624"), task(CAPITAL, "Canberra", note="new")]) == []


@pytest.mark.parametrize(
    "rows",
    [
        [task("Fix the bug.", repo=name) for name in "ab"],
        [task("Fix the bug.", tests=f"assert {name}()") for name in "ab"],
        [task("Win the game.", "won", extra_info={"seed": seed}) for seed in (1, 2)],
        [task("Look it up.", "7", tools=tool(name)) for name in "ab"],
        [task("Is the review kind?", "yes", review=text) for text in "abc"],
        [task("Guess the word.", word) for word in ("crane", "slate", "pious")],
        [task("Guess the word.", solution=word) for word in ("crane", "slate", "pious")],
        [task("2 * 0?", "0"), task("12 * 0?", "0"), task("3 * 2 * 0?", "0")],
    ],
)
def test_tasks_that_only_share_a_prompt_stay(rows):
    assert trained(rows, rows[:1]) == trained(rows[1:], rows[:1]) == rows[1:]
    assert len(training_tasks(rows, None, 1, None, 0).train.tasks) == len(rows) - 1


@pytest.mark.parametrize("count", [2, 4])
def test_a_question_with_several_worked_solutions_is_on_one_side(count):
    rows = [task(f"{n} + 0?", n, solution=f"Way {way} gives {n}.") for n in range(20) for way in range(count)]
    train, validation = (
        [task.fields["answer"] for task in side.tasks] for side in training_tasks(rows, None, None, None, 0)
    )
    assert train == [row["answer"] for row in rows if row["answer"] not in validation]


def test_tasks_with_other_images_stay():
    rows = [task("How many dogs are in this picture, in all?", "2", image=opened(noise(n))) for n in (1, 2)]
    assert [opened(row["image"]).tobytes() for row in trained(rows, rows[:1])] == [rows[1]["image"].tobytes()]
