"""Puts a task's fields together as the messages that ask it."""

import re
from string import ascii_uppercase

from rolltap.tasks import calls, chats, fields, hiding, references
from rolltap.tasks.fields import BadField, find, find_list, find_text
from rolltap.tasks.images import with_images
from rolltap.utils.json import Json

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# A question in several fields is joined in this order.
_PARTS = ("prompt", "instruction", *fields.PASSAGES, "problem", "question", "query", "input")
_SHORT_INPUT = 20
_INSTRUCTION_CHECKS = ("key", "instruction_id_list", "kwargs")
# These fields are used in other ways, or describe a task without being part of its question.
_NO_QUESTION = (
    *(*fields.ID, *fields.IMAGES, *fields.GRADER, *fields.SYSTEM, *references.REWARD_FIELDS),
    *(fields.EXTRA_INFO, "history", "generator", "puzzle", "entry_point", "target"),
    *("data_source", "ability", "env_class", "agent_name", "split", "index", "idx", "metadata"),
    *("category", "subject", "topic", "type", "level", "difficulty", "label", "tags", "url", "uuid", "nums"),
)


def question_messages(task: Json) -> list[Json]:
    """Return the messages that ask a task. They never hold its reference reply."""
    task = references.standard_fields(task)
    messages = with_images(_messages(task), task)
    if not any("".join(_texts(message.get("content"))).strip() for message in messages):
        raise BadField("its messages are empty. Fill in the question, or delete the task.")
    system = find_text(task, fields.SYSTEM)
    if system and messages[0]["role"] in ("system", "developer"):
        raise BadField("it has both a `system` field and a system message. Keep one.")
    return [{"role": "system", "content": system}, *messages] if system else messages


def unsent_fields(task: Json) -> list[str]:
    """Return the names of the fields that may be part of the question, and are not in its messages."""
    task = references.standard_fields(task)
    sent = "\n".join(_texts(_messages(task)))
    named_chat = chats.find_chat(task)
    # A `source` is where a task comes from, unless a `target` makes it the text to translate.
    used = (
        *_NO_QUESTION,
        *(named_chat[:1] if named_chat else ()),
        *(calls.TOOLS if calls.offered_tools(task) else ()),
        *(_INSTRUCTION_CHECKS if "instruction_id_list" in task else ()),
        *(() if "target" in task else ("source",)),
    )
    shown = hiding.without_solutions(task)
    shown |= {name: task[name] for name in task.keys() - shown.keys() if _is_asked_about(task, name, sent)}
    return [
        name
        for name, value in shown.items()
        if not fields.is_among(name, used)
        and not fields.fold(name).startswith("test")
        and not name.endswith("_id")
        and not all(_holds(sent, name, text) for text in _texts(fields.parsed(value)))
    ]


def _is_asked_about(task: Json, name: str, question: str) -> bool:
    """Say whether a field such as `response` is what the question is about, and not its worked solution."""
    answer = find(task, fields.ANSWER)
    is_named = re.search(rf"(?i)\b(?:the|this|following) {re.escape(name)}\b", question)
    return bool(is_named) and answer is not None and fields.as_text(answer) not in str(task[name])


def _holds(question: str, name: str, text: str) -> bool:
    """Say whether a question has a field's text. A short `input` must stand apart, or it may be chance."""
    text = text.strip()
    if name != "input" or not 0 < len(text) <= _SHORT_INPUT:
        return text in question
    return bool(re.search(rf"""(?m)(?:^|[:"'`] *){re.escape(text)}(?:[.?]? *$|["'`])""", question))


def with_choices(question: str, choices: list[str]) -> str:
    options = "\n".join(f"{ascii_uppercase[index]}. {choice}" for index, choice in enumerate(choices))
    return (
        f'{question}\n\n{options}\n\nEnd your reply with a line "Answer: X", where X is one option\'s letter.'
    )


def _messages(task: Json) -> list[Json]:
    named_chat = chats.find_chat(task)
    if not chats.as_chat(find(task, fields.MESSAGES)):
        _check_messages(find_list(task, fields.MESSAGES) or [])
    if named_chat is None:
        return [*_history(task), {"role": "user", "content": _question(task)}]
    name, chat = named_chat
    messages = chats.asking_part(chat)
    _check_messages(messages)
    if any(message["role"] == "user" for message in messages):
        return messages
    others = {key: value for key, value in task.items() if not fields.is_among(key, (name,))}
    if messages and not fields.has(others, fields.PROMPT):
        return messages
    return [*messages, {"role": "user", "content": _question(others)}]


def _question(task: Json) -> str:
    if isinstance(prompt := find(task, fields.PROMPT), list):
        _check_messages(prompt)
    if find_text(task, fields.PROMPT) is None:
        raise BadField(
            f"there is nothing to ask. Fill in `prompt`, `question`, `problem` or `messages` (its fields are "
            f"{', '.join(task)}), or pass an --agent that reads these fields."
        )
    # Beside a question, a `query` is often the SQL that answers it.
    skipped = ("query",) if fields.has(task, ("prompt", "question", "problem")) else ()
    parts: list[str] = []
    for name in _PARTS:
        part = None if name in skipped else _part(task, name)
        # A prompt is often made from the other fields. Alpaca's `input` adds to its instruction.
        if part and not (parts and _repeats(task, name, part, parts)):
            parts.append(part)
    text = "\n\n".join(parts)
    # A `prompt` lists its own options, while a bare question needs them.
    if not fields.has(task, ("prompt",)) and (choices := fields.choices(task)):
        return with_choices(text, choices)
    return text


def _repeats(task: Json, name: str, part: str, earlier: list[str]) -> bool:
    if fields.has(task, ("prompt",)) and _holds(earlier[0], name, part):
        return True
    return name != "input" and part.strip() in map(str.strip, earlier)


def _part(task: Json, name: str) -> str | None:
    """Return one field of a question as text. A list of passages is joined, and other structures are not."""
    value = find(task, (name,))
    if name in fields.PASSAGES and isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    return None if value is None or isinstance(value, list | dict) else fields.as_text(value)


def _history(task: Json) -> list[Json]:
    """Return a task's earlier turns: messages, or Alpaca's pairs of a question and its reply."""
    pairs = fields.parsed(find(task, ("history",))) or []
    if chat := chats.as_chat(pairs):
        _check_messages(chat)
        return [dict(message) for message in chat]
    if not isinstance(pairs, list) or not all(map(_is_exchange, pairs)):
        raise BadField('`history` must be pairs such as [["Hi", "Hello"]]. Correct it, or rename the field.')
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _is_exchange(pair: object) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and all(isinstance(text, str) for text in pair)


def _check_messages(messages: list[Json]) -> None:
    for number, message in enumerate(messages, 1):
        if not (
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str | list) or message.get("tool_calls"))
        ):
            raise BadField(f'message {number} needs the form {{"role": "user", "content": "..."}}.')
        # Under a misspelt role, a reference reply would be taken for part of the question.
        if message["role"] not in _ROLES:
            raise BadField(
                f"message {number} has the role {message['role']!r:.40}. Use one of {', '.join(_ROLES)}."
            )


def _texts(value: object) -> list[str]:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _texts(item)]
    return [] if value is None else [fields.as_text(value)]
