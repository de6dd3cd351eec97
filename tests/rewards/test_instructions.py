"""Tests the `ifeval` grader and benchmark, on made-up rows in the published shape."""

import pytest

import rolltap
from rolltap.errors import SetupError
from rolltap.rewards.evaluators import choose_grader
from rolltap.rewards.instruction_checks import CHECKS
from rolltap.rewards.instructions import Instructions
from rolltap.tasks.loading import load_tasks, training_tasks
from tests.rollouts.test_graded_runs import cut_off
from tests.support.provider import provider
from tests.tasks.test_benchmarks import publish  # noqa: F401

pytestmark = pytest.mark.real

ENGLISH = "the weather is lovely today and we are going for a walk"
GERMAN = "das wetter ist heute schön und wir gehen zusammen spazieren"
# Each instruction has its arguments, a reply that follows it, and replies that do not.
CASES = {
    "change_case:capital_word_frequency": (
        {"capital_frequency": 2, "capital_relation": "at least"},
        "It is VERY, VERY big.",
        "It is WELL-KNOWN.",
    ),
    "change_case:english_capital": ({}, ENGLISH.upper(), ENGLISH, GERMAN.upper()),
    "change_case:english_lowercase": ({}, ENGLISH, ENGLISH.capitalize(), GERMAN),
    "combination:repeat_prompt": (
        {"prompt_to_repeat": "Name a tree."},
        "name a tree. Oak",
        "Oak. Name a tree.",
    ),
    "combination:two_responses": ({}, "Oak\n******\nElm", "Oak\n******\nOak", "Oak************Elm"),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[name], [city]", "[name] [ci\nty]"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "Bye.\np. s. Hi", "Bye. PxSx"),
    "detectable_format:constrained_response": ({}, "Well. My answer is maybe.", "My answer is perhaps."),
    "detectable_format:json_format": ({}, '```JSON\n{"a": 1}\n```', 'Here: {"a": 1}', "[" * 50_000 + "1"),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Part", "num_sections": 2},
        "Part 1\nOak\nPart 2\nElm",
        "Part 1\nOak\nPART 2",
    ),
    "detectable_format:number_bullet_lists": (
        {"num_bullets": 2},
        "**Trees**\n* Oak\n - Elm",
        "* a\n* b\n* c",
    ),
    "detectable_format:number_highlighted_sections": (
        {"num_highlights": 2},
        "*Oak*, **elm**",
        "*Oak* and * *",
    ),
    "detectable_format:title": ({}, "<<Trees>>\nOak", "<< >> Oak", "<<Tr\nees>>"),
    "keywords:existence": ({"keywords": ["oak", "c++"]}, "OAKS in C++", "Oak in C"),
    "keywords:forbidden_words": ({"forbidden_words": ["oak"]}, "A cloak", "An Oak."),
    "keywords:frequency": ({"keyword": "oak", "frequency": 2, "relation": "less than"}, "Oak", "Oak, oak"),
    "keywords:letter_frequency": (
        {"letter": "#", "let_frequency": 2, "let_relation": "at least"},
        "#a #b",
        "#a",
    ),
    "language:response_language": ({"language": "de"}, GERMAN, ENGLISH, "123 456"),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "elm"},
        'Oak.\n\n"Elm, too."',
        "Elm.\n\nOak.",
        "Oak.\n\nElm.\n\nAsh.",
    ),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "Oak\n***\nElm\n***", "Oak *** *** Elm"),
    "length_constraints:number_sentences": (
        {"num_sentences": 3, "relation": "less than"},
        "Dr. Lee has 1.5 oaks, e.g. these. Why?",
        'One. "Two!" Three',
    ),
    "length_constraints:number_words": ({"num_words": 3, "relation": "at least"}, "An old oak", "Old oak !"),
    "punctuation:no_comma": ({}, "Oak and elm", "Oak, elm"),
    "startend:end_checker": ({"end_phrase": "Any questions?"}, '"Oak. any questions?"', "Any questions? Bye"),
    "startend:quotation": ({}, '\n"Oak"\n', '"Oak" it is'),
}
NO_COMMA = {
    "key": 1,
    "prompt": "Name trees.",
    "instruction_id_list": ["punctuation:no_comma"],
    "kwargs": [{}],
}


@pytest.mark.parametrize("name", CHECKS)
async def test_an_instruction_passes_only_a_reply_that_follows_it(name):
    arguments, right, *wrong = CASES[name]
    grader = Instructions({"instruction_id_list": [name], "kwargs": [arguments]})
    assert [await grader.score(reply) for reply in (right, *wrong)] == [1] + [0] * len(wrong)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("count:emoji", {}, "none of IFEval's 25 instructions"),
        ("keywords:existence", {}, "takes keywords, and its `kwargs` has none"),
        ("length_constraints:number_words", {"num_words": 3, "relation": "about"}, "`relation` .* is wrong"),
        ("language:response_language", {"language": "German"}, "cannot be detected"),
    ],
)
def test_a_task_that_cannot_be_checked_is_refused_before_the_run(name, arguments, message):
    tasks = load_tasks([NO_COMMA | {"instruction_id_list": [name], "kwargs": [arguments]}])
    with pytest.raises(SetupError, match=f"task 1: .*{message}"):
        choose_grader(tasks, "ifeval", None)


def test_the_benchmark_passes_a_whole_reply_that_follows_every_instruction(publish, caplog):  # noqa: F811
    names = ["punctuation:no_comma", "length_constraints:number_words"]
    padded = [{"num_words": None, "relation": None}, {"num_words": 4, "relation": "less than"}]
    publish("ifeval", [NO_COMMA | {"instruction_id_list": names, "kwargs": padded}])
    replies = ["<think>Hm, well</think>\n\nOak and elm", "Oak, elm", "Oak and an elm", "", "."]
    replies += ["<think>Oak</think>", {"role": "assistant", "reasoning_content": "Oak", "content": ""}]
    replies += [cut_off("Answer: oak. And"), cut_off("Oak", "content_filter")]
    replies += ["Oak <think>a, b", "Oak <think>a, b</think> elm", "<think>a</think>a, b</think>Oak"]
    with provider(lambda body: replies.pop(0)) as served:
        report = rolltap.evaluate("ifeval", model="m", base_url=served.url, concurrency=1, attempts=12)
    assert [rollout.reward for rollout in report.results[0].rollouts] == [1] + [0] * 11
    assert served.requests[0]["messages"] == [{"role": "user", "content": "Name trees."}]
    assert "does not send" not in caplog.text
    publish("math", [{"problem": "Who?", "solution": "\\boxed{Evelyn}"}])
    assert training_tasks("math", "ifeval", None, None, 0).train.grader == "fitting"


@pytest.mark.real
def test_a_tag_that_the_model_only_writes_hides_nothing(make_rig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rig = make_rig(template="qwen2_5")
    rig.say("a, b</think>fine", "a b</think>fine")
    report = rolltap.evaluate([NO_COMMA], gateway=rig.url, evaluator="ifeval", concurrency=1, attempts=2)
    assert [rollout.reward for rollout in report.results[0].rollouts] == [0, 1]
    reply = {"role": "assistant", "reasoning_content": "Hm", "content": "a, b</think>fine"}
    with provider(lambda body: reply) as served:
        assert (
            rolltap.evaluate([NO_COMMA], evaluator="ifeval", model="m", base_url=served.url).mean_reward == 0
        )
