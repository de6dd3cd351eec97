"""Tests the `calls` grader and the BFCL benchmarks, on made-up rows in the published shape."""

import json

import huggingface_hub.constants
import pytest

import rolltap
from rolltap.errors import SetupError
from rolltap.rewards.calls import Calls
from rolltap.rewards.evaluators import choose_grader
from rolltap.rewards.grading import without_answers
from rolltap.tasks.bfcl import CATEGORIES, Bfcl
from rolltap.tasks.loading import load_tasks
from tests.rollouts.test_graded_runs import cut_off
from tests.support.provider import provider

pytestmark = pytest.mark.real

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "at": {"type": "object"}}
FORECAST = {
    "name": "forecast",
    "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]},
}
ACCEPTED = {"city": ["New York", "NYC"], "days": [1, ""], "at": ["", {"hour": [9], "zone": ["UTC", ""]}]}


def calling(*calls, name="forecast"):
    texts = [call if isinstance(call, str) else json.dumps(call) for call in calls]
    tool_calls = [
        {"id": f"c{index}", "type": "function", "function": {"name": name, "arguments": text}}
        for index, text in enumerate(texts)
    ]
    return {"role": "assistant", "content": None, "tool_calls": tool_calls}


def expecting(*calls):
    return {
        "prompt": "Weather?",
        "tools": [FORECAST],
        "expected_calls": [{"name": "forecast"} | c for c in calls],
    }


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        (calling({"city": "new-york"}), 1),
        (calling({"city": "NYC", "days": 1, "at": {"hour": 9.0}}), 1),
        (calling({"city": "Oslo"}), 0),
        (calling({"city": ["NYC"]}), 0),
        (calling({"days": 1}), 0),
        (calling({"city": "NYC", "days": True}), 0),
        (calling({"city": "NYC", "days": 1.0}), 0),
        (calling({"city": "NYC", "days": "1"}), 0),
        (calling({"city": "NYC", "at": {"zone": "UTC"}}), 0),
        (calling({"city": "NYC", "wind": 1}), 0),
        (calling({"city": "NYC"}, name="other"), 0),
        (calling({"city": "NYC"}, {"city": "NYC"}), 0),
        (calling({"city": "NYC"}) | {"malformed_call": True}, 0),
        (calling('{"city": '), 0),
        (calling("[" * 50_000), 0),
        (calling('["NYC"]'), 0),
        ({"content": 'forecast(city="NYC")'}, 0),
    ],
)
def test_a_call_must_have_accepted_values(reply, score):
    assert Calls(expecting({"accepted": ACCEPTED})).score([reply]) == score


def test_plain_arguments_are_compared_exactly():
    grader = Calls(expecting({"arguments": {"city": "St. Louis"}}))
    assert [grader.score([calling({"city": city})]) for city in ("St. Louis", "st louis")] == [1, 0]


def test_calls_are_paired_in_any_order_and_each_only_once():
    grader = Calls(expecting({"accepted": {"city": ["Oslo", "Rome"]}}, {"accepted": {"city": ["Oslo"]}}))
    oslo, rome = {"city": "Oslo"}, {"city": "Rome"}
    assert [grader.score([calling(*calls)]) for calls in ((oslo, rome), (rome, oslo), (rome, rome))] == [
        1,
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tools": []}, "it needs `tools`"),
        ({"expected_calls": [{"name": "other"}]}, "not among its `tools`"),
        ({"expected_calls": [{"name": "forecast", "parameters": {}}]}, "under `arguments`"),
        ({"expected_calls": [{"name": "forecast", "accepted": {"city": "Oslo"}}]}, "`accepted` such as"),
        ({"expected_calls": ["forecast()"]}, "needs the form"),
    ],
)
def test_a_task_that_cannot_be_checked_is_refused_before_the_run(change, message):
    with pytest.raises(SetupError, match=f"task 1: .*{message}"):
        choose_grader(load_tasks([expecting() | change]), None, None)


def test_a_program_is_shown_the_tools_and_not_the_calls():
    assert without_answers(["calls"], expecting({})).keys() == {"prompt", "tools"}


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Put a row of each category into the hub's cache, and return the folder that has them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / f"datasets--{Bfcl.source.replace('/', '--')}"
    folder = repository / "snapshots" / ("0" * 40)
    (folder / "possible_answer").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(folder.name)
    properties = {"type": {"type": "tuple", "items": {"type": "float"}}}
    function = {"name": "sky.forecast", "parameters": {"type": "dict", "properties": properties}}
    for category in CATEGORIES:
        row = {
            "id": f"{category}_0",
            "question": [[{"role": "user", "content": "Sky?"}]],
            "function": [function],
        }
        (folder / f"BFCL_v3_{category}.json").write_text(json.dumps(row))
        if category != "irrelevance":
            name = "forecast" if category == "multiple" else "sky.forecast"
            answer = {"id": row["id"], "ground_truth": [{name: {"type": [[1.5, 2.0]]}}]}
            (folder / "possible_answer" / f"BFCL_v3_{category}.json").write_text(json.dumps(answer))
    return folder


def rewards(name, replies):
    with provider(lambda body: replies.pop(0)) as served:
        report = rolltap.evaluate(name, model="m", base_url=served.url, concurrency=1, attempts=len(replies))
    return [rollout.reward for rollout in report.results[0].rollouts], served.requests


def test_the_built_in_agent_offers_a_tasks_tools_and_its_calls_are_graded(published, caplog):
    replies = [calling({"type": values}, name="sky_forecast") for values in ([1.5, 2], [2, 1.5])]
    scores, requests = rewards("bfcl/simple", [*replies, "It is grey."])
    assert scores == [1, 0, 0] and len(requests) == 3
    schema = {"type": "object", "properties": {"type": {"type": "array", "items": {"type": "number"}}}}
    assert requests[0]["tools"] == [
        {"type": "function", "function": {"name": "sky_forecast", "parameters": schema}}
    ]
    assert "does not send" not in caplog.text


def test_where_no_tool_fits_only_a_finished_reply_in_words_passes(published):
    replies = [
        "No tool does that.",
        calling({}, name="sky_forecast"),
        "",
        "<think>Hm</think>",
        cut_off("I will"),
    ]
    assert rewards("bfcl/irrelevance", replies)[0] == [1, 0, 0, 0, 0]


def test_a_row_that_lacks_its_tool_is_left_out_and_a_changed_file_is_explained(published, caplog):
    assert {task.fields["category"] for task in load_tasks("bfcl").tasks} == set(CATEGORIES) - {"multiple"}
    assert "1 rows of gorilla-llm/Berkeley-Function-Calling-Leaderboard lack their tools" in caplog.text
    (published / "BFCL_v3_simple.json").write_text('{"id": "simple_0"}')
    with pytest.raises(SetupError, match=r"\(simple\) is not of the expected shape"):
        load_tasks("bfcl")
    with pytest.raises(SetupError, match=r"Cannot load gorilla-llm.*Check the connection"):
        load_tasks("bfcl-live")
    with pytest.raises(SetupError, match="for evaluation only"):
        load_tasks("bfcl", split="train")


def test_a_providers_broken_call_or_filtered_reply_is_no_decision_to_call_nothing(tmp_path):
    broken = '{"name": "forecast", "arguments": {"city": "Oslo"}'
    replies = ["No forecast is needed.", "<think>A <tool_call>? No.</think>None fits."]
    replies += [f"<tool_call>{broken}</tool_call>", broken, "[TOOL_CALLS]fo", cut_off("I", "content_filter")]
    task = {"prompt": "Hello?", "tools": [FORECAST], "expected_calls": []}
    with provider(lambda body: replies.pop(0)) as served:
        settings = {"model": "m", "base_url": served.url, "store": tmp_path, "concurrency": 1}
        report = rolltap.evaluate([task], attempts=6, **settings)
    assert [rollout.reward for rollout in report.results[0].rollouts] == [1, 1, 0, 0, 0, 0]
