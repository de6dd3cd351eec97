"""Tasks, and the chat messages that ask them."""

from dataclasses import dataclass
from string import ascii_uppercase
from typing import NamedTuple

from rolltap.errors import SetupError
from rolltap.tasks import fields as names
from rolltap.tasks.fields import BadField, find, find_list, find_text
from rolltap.tasks.images import with_images
from rolltap.utils.json import Json

MATH = "Work it out step by step, and put the final answer in \\boxed{}."
SHORT = 'End your reply with a line "Answer: ...", which holds the answer alone, in as few words as possible.'
TAGGED = "End your reply with the answer alone between <answer> and </answer>."
CODE = "Reply with the complete solution in one ```python block."


@dataclass(frozen=True)
class Task:
    id: str
    fields: Json
    """The agent's payload, and an evaluator's `task`."""
    origin: str
    """Where a person finds it, such as "tasks.csv, line 7"."""


@dataclass(frozen=True)
class TaskSet:
    name: str
    split: str
    tasks: list[Task]
    grader: str | None
    """The built-in grader that fits, if one does."""
    from_file: bool = False


class TrainingTasks(NamedTuple):
    train: TaskSet
    validation: TaskSet


def prompt_messages(task: Task) -> list[Json]:
    """What the built-in one-turn agent sends."""
    try:
        messages = with_images(_messages(task.fields), task.fields)
        system = find_text(task.fields, names.SYSTEM)
        if system and messages[0]["role"] in ("system", "developer"):
            raise BadField("it has both a `system` field and a system message. Keep one.")
    except BadField as error:
        raise SetupError(f"{task.origin}: {error}") from None
    return [{"role": "system", "content": system}, *messages] if system else messages


def _messages(fields: Json) -> list[Json]:
    prompt = find(fields, names.PROMPT)
    messages = find_list(fields, names.MESSAGES) or (prompt if isinstance(prompt, list) else None)
    if messages:
        for number, message in enumerate(messages, 1):
            if not _is_message(message):
                raise BadField(f'message {number} needs the form {{"role": "user", "content": "..."}}.')
        return [dict(message) for message in messages]
    text = find_text(fields, names.PROMPT)
    if text is None:
        raise BadField(
            f"there is nothing to ask. Fill in `prompt`, `question`, `problem` or `messages` (its fields are "
            f"{', '.join(fields)}), or pass an --agent that reads these fields."
        )
    # A `prompt` is complete as it stands, while a bare question needs its options.
    if find(fields, ("prompt",)) is None and (choices := names.choices(fields)):
        text = with_choices(text, choices)
    return [{"role": "user", "content": text}]


def _is_message(message: object) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str | list) or bool(message.get("tool_calls")))
    )


def with_choices(question: str, choices: list[str]) -> str:
    options = "\n".join(f"{ascii_uppercase[index]}. {choice}" for index, choice in enumerate(choices))
    return (
        f'{question}\n\n{options}\n\nEnd your reply with a line "Answer: X", where X is one option\'s letter.'
    )
