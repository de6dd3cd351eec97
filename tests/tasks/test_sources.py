"""Tests tasks that are given from Python, and those held out for validation."""

import json
from pathlib import Path
from types import MappingProxyType

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rolltap.errors import SetupError
from rolltap.rewards.grading import BY_TASK
from rolltap.tasks.loading import load_tasks, training_tasks
from tests.support.vision import noise, opened


def sums(count, first=0):
    return [{"question": f"{number} + 0?", "answer": number} for number in range(first, first + count)]


def held_out(*arguments):
    return [task.fields["answer"] for task in training_tasks(*arguments, None, 0).validation.tasks]


def test_paths_and_iterables_load_like_a_file(tmp_path):
    (path := tmp_path / "tasks.json").write_text(json.dumps(sums(3)))
    expected = load_tasks(str(path), limit=2)
    assert load_tasks(path, limit=2) == expected
    with_numpy = [row | {"answer": np.int64(row["answer"])} for row in sums(3)]
    for source in (sums(3), map(MappingProxyType, sums(3)), with_numpy, datasets.Dataset.from_list(sums(3))):
        tasks = load_tasks(source, limit=2)
        assert (tasks.name, tasks.grader, tasks.tasks[1].origin) == ("tasks", "math", "task 2")
        assert [(task.id, task.fields) for task in tasks.tasks] == [
            (task.id, task.fields) for task in expected.tasks
        ]


def test_a_data_set_loses_its_padding_and_keeps_its_images():
    rows = [{"tool": {"city": 1}}, {"tool": {"road": 2}}]
    assert [task.fields for task in load_tasks(datasets.Dataset.from_list(rows)).tasks] == rows
    (task,) = load_tasks([{"image": opened(noise(1))}]).tasks
    assert opened(task.fields["image"]).tobytes() == opened(noise(1)).tobytes()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([*sums(2), "Why?"], "task 3: a task must be an object"),
        ([*sums(2), {"answer": 1}], "task 3: this task has no question"),
        ([*sums(2), {"question": float("nan")}], "task 3: `question` holds nan"),
        ([*sums(2), {"question": {1}}], "task 3: `question` holds"),
        ([{1: "Why?"}], "task 1: a field's name must be text"),
        ([{"id": 1}, {"id": 1}], "task 2: the ID '1' is also that of task 1"),
        ([], "There are no tasks"),
        ({"question": "Why?"}, "Tasks are a name, a path or a list"),
        (Path("gsm8k"), "Cannot read gsm8k"),
    ],
)
def test_a_bad_source_from_python_is_named(source, message):
    with pytest.raises(SetupError, match=f"^{message}"):
        load_tasks(source)


def test_too_few_tasks_for_validation_get_a_warning(caplog):
    assert held_out(sums(7), None, 0) == [] and not caplog.messages
    assert held_out(sums(7), None, None) == []
    assert "There will be no validation" in caplog.text


def test_the_held_out_tasks_are_those_of_stored_runs(tmp_path):
    assert held_out(sums(30), None, None) == held_out(sums(30)[::-1], None, None) == [2, 28, 6]
    rows = [row | {"more": {f"key{row['answer'] % 2}": 1}} for row in sums(30)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "t.parquet")
    assert held_out(tmp_path / "t.parquet", None, None) == [10, 9, 0]


def test_the_size_is_exact_and_copies_are_not_trained_on():
    train, validation = training_tasks(sums(7) * 2, None, 3, None, 0)
    assert (len(train.tasks), len(validation.tasks)) == (8, 3)
    assert held_out(sums(7), sums(5, 10), 2) == [10, 11]
    numbered = [task | {"extra_info": {"index": index}} for index, task in enumerate(sums(7) * 2)]
    train, validation = training_tasks(numbered, None, 3, None, 0)
    assert (len(train.tasks), len(validation.tasks)) == (8, 3)


@pytest.mark.parametrize(
    ("val_source", "size", "message"),
    [
        (None, 7, "--val-size is 7, and the number of different tasks in tasks is 7"),
        (None, -1, "0 or more"),
        (sums(2, 10), 3, "--val-size is 3, and tasks has only 2"),
        (sums(2, 10), 0, "turns validation off"),
        (sums(7), None, "Every task of tasks is held out"),
    ],
)
def test_a_size_that_cannot_be_met_is_refused(val_source, size, message):
    with pytest.raises(SetupError, match=message):
        held_out(sums(7) * 2, val_source, size)


def test_validation_tasks_of_another_kind_get_their_own_grader():
    assert (
        training_tasks(sums(3), [{"question": "Where?", "answer": "Oslo"}], None, None, 0).train.grader
        == BY_TASK
    )
