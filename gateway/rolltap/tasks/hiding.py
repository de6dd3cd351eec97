"""Removes a task's answers and worked solutions, before a program that the policy drives sees it."""

import json

from rolltap.tasks import chats, fields, references
from rolltap.utils.json import Json

# These names give the answer away wherever they stand.
SOLUTIONS = (
    *("answer", "answers", "ground_truth", "expected_answer", "final_answer", "correct_answer", "answer_key"),
    *("golden_answers", "aliases", "solution", "solutions", "canonical_solution", "reference_solution"),
    *("reference_answer", "rationale", "explanation", "generations", "chosen", "rejected"),
    *("gt_answer", "gold_answer", "cot", "chain_of_thought", "expected_calls"),
)
# These do so beside a task's own fields.
_LABELS = ("gold", "gt", "label")
# These may be a setting or a part of the question, so they are hidden only if they hold the answer.
_REPLIES = ("output", "completion", "response", "reasoning")
# Below the top, a name such as `target` stands for an answer only in these fields.
_ABOUT_THE_TASK = (*references.REWARD_FIELDS, fields.EXTRA_INFO, "metadata", "meta", "info")
# In these, an `answer` belongs to a schema or to a worked example, and is part of the question.
_PART_OF_QUESTION = (
    *(*chats.CHAT_FIELDS, *fields.PASSAGES, *fields.CHOICES),
    *("tools", "functions", "response_format", "schema", "examples", "few_shot", "history"),
)


def without_reply(task: Json) -> Json:
    """Return a task whose chats stop before the reference reply."""
    shown = dict(task)
    for name, value in task.items():
        if fields.is_among(name, chats.CHAT_FIELDS) and name != "chosen" and (chat := chats.as_chat(value)):
            shown[name] = _like(value, chats.asking_part(chat))
        elif fields.is_among(name, _ABOUT_THE_TASK) and isinstance(inner := fields.parsed(value), dict):
            shown[name] = _like(value, without_reply(inner))
    return shown


def without_solutions(task: Json, more_names: fields.Names = ()) -> Json:
    """Return a task without its answers at any depth, its reference reply, or the fields in `more_names`."""
    standard = references.standard_fields(task)
    answer = fields.as_text(fields.find(standard, fields.ANSWER))
    replies = [name for name in _REPLIES if answer in str(task.get(name, ""))]
    hidden = (*SOLUTIONS, *_LABELS, *replies, *fields.ANSWER, *more_names)
    shown = _without(without_reply(task), hidden, is_about_task=True)
    # Alpaca's `text` is the question and the reply in one.
    reply = (references.reference_reply(task) or "").strip()
    if reply and "instruction" in task and reply in str(shown.get("text", "")):
        del shown["text"]
    if (named_chat := chats.find_chat(task)) and named_chat[0] == "chosen":
        shown["messages"] = chats.asking_part(named_chat[1])
    # Countdown's numbers and target are its question.
    if fields.has(standard, ("nums",)) and not fields.has(task, ("nums",)):
        shown |= {name: standard[name] for name in ("nums", "target") if name in standard}
    return shown


def _without(task: Json, hidden: fields.Names, *, is_about_task: bool) -> Json:
    names = (*hidden, *references.reply_fields(task)) if is_about_task else hidden
    kept = ("target",) if fields.has(task, ("nums",)) else ()
    shown = {}
    for name, value in task.items():
        if fields.is_among(name, names) and not fields.is_among(name, kept):
            continue
        if fields.is_among(name, _ABOUT_THE_TASK):
            value = _like(value, _inside(fields.parsed(value), hidden, is_about_task=True))
        elif not fields.is_among(name, _PART_OF_QUESTION):
            value = _like(value, _inside(fields.parsed(value), SOLUTIONS, is_about_task=False))
        shown[name] = value
    return shown


def _inside(value: object, hidden: fields.Names, *, is_about_task: bool) -> object:
    if isinstance(value, list):
        return [_inside(item, hidden, is_about_task=is_about_task) for item in value]
    return _without(value, hidden, is_about_task=is_about_task) if isinstance(value, dict) else value


def _like(original: object, value: object) -> object:
    """Return a value in its original's form, which in a CSV cell is JSON text."""
    if value == fields.parsed(original):
        return original
    return json.dumps(value, ensure_ascii=False) if isinstance(original, str) else value
