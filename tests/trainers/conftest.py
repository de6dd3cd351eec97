import json

import pytest

from tests.support.trainees import TWO_TURNS


@pytest.fixture
def tasks(tmp_path):
    path = tmp_path / "tasks.jsonl"
    path.write_text("".join(json.dumps({"prompt": f"Task {number}"}) + "\n" for number in range(20)))
    return path


@pytest.fixture
def command(tasks, tiny_model, tmp_path):
    flags = f"--agent {TWO_TURNS} --groups 2 --group-size 3 --max-tokens 3 --learning-rate 0.01"
    return ["train", tasks, "--model", tiny_model, "--store", tmp_path, *flags.split()]
