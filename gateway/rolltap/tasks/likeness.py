"""Reads what makes a task the one that it is, in a form that does not depend on how its set stores it."""

import re
from functools import cached_property

import orjson
from xxhash import xxh3_128_digest

from rolltap.tasks import calls, chats, fields, harbor, hiding, references
from rolltap.tasks.answers import marked
from rolltap.tasks.environments import VERIFIERS, environment_of
from rolltap.tasks.questions import question_messages
from rolltap.tasks.task import CODE, MATH, SHORT, TAGGED, Task
from rolltap.utils.json import Json

# The digests of a task's other fields than its question, its answer and its labels, by their folded names.
Setting = dict[str, bytes]

NUMBERING = ("index", "idx", "uuid", "split")
_LABELS = (
    *(*fields.ID, harbor.FOLDER_FIELD, *NUMBERING, *fields.GRADER, "data_source", "dataset", "origin"),
    *("ability", "category", "subject", "topic", "type", "level", "difficulty", "tags", "license", "author"),
    *("annotator", "model", "style"),
)
_ASKING = (*chats.CHAT_FIELDS, *fields.PROMPT, *fields.SYSTEM, *fields.IMAGES)
_NESTING = (*references.REWARD_FIELDS, fields.EXTRA_INFO, "metadata", "meta", "info")
_DECISIVE = (
    *(*calls.TOOLS, "seed", "repo", "repository", "repo_url", "base_commit", "commit", "docker_image"),
    *("db_id", "database", "env", "environment", "env_class", "openenv", VERIFIERS),
)
_INSTRUCTION = re.compile("|".join(map(re.escape, (MATH, SHORT, TAGGED, CODE))))
_SENTENCE_END = re.compile(r"(?<=[:.?!])\s+|\n")
_QUANTITY = re.compile(r"[$€£]?(-?\d[\d,./]*?)(?:\.0+)?(?:\s*%|(?:\s+[^\W\d]{2,})+)?\.?")
# A shorter question may be part of another's sentence by chance.
_SHORTEST_PART = 30


class Likeness:
    def __init__(self, task: Task) -> None:
        self.task = task
        try:
            messages = question_messages(task.fields)
        except fields.BadField:
            # Only the task's own agent knows what it asks.
            messages = []
        self._system = [_text(message) for message in messages if message["role"] == "system"]
        text = "\n".join(_text(message) for message in messages if message["role"] != "system")
        parts = _SENTENCE_END.split(_INSTRUCTION.sub("", text).casefold())
        sentences = list(filter(None, ("".join(part.split()) for part in parts)))
        self._sentences = "\n".join(["", *sentences, ""])
        # What the task asks, without spacing, case or a benchmark's instruction. It is "" if unknown.
        self.question = "".join(sentences)

    def overlaps(self, other: "Likeness") -> bool:
        """Say whether two questions are the same, but for an instruction that one of them adds."""
        short, long = (self, other) if len(self.question) <= len(other.question) else (other, self)
        if len(short.question) < _SHORTEST_PART:
            return short._sentences in long._sentences
        return short.question in long.question

    @cached_property
    def answer(self) -> str:
        """The answer without its spacing, case or unit. It is "" if unknown."""
        with fields.located(self.task.origin):
            answer = fields.find(references.standard_fields(self.task.fields), fields.ANSWER)
        text = "" if answer is None else fields.as_text(answer)
        text = (marked(text) or text).strip().casefold()
        quantity = _QUANTITY.fullmatch(text)
        return re.sub(r"[\s,]", "", quantity[1] if quantity else text).removesuffix(".")

    @cached_property
    def secret(self) -> str | bytes:
        """The answer, or else the hidden fields, which may be the task itself, such as the word to guess."""
        row = self.task.fields
        if self.answer or any(fields.fold(name).startswith("test") for name in row):
            return self.answer
        replies = (*references.reply_fields(row), *_ASKING)
        hidden = {
            name: value
            for name, value in row.items()
            if value != self._shown.get(name) and not fields.is_among(name, replies)
        }
        return _digest(hidden) if hidden else ""

    @cached_property
    def setting(self) -> Setting:
        row = dict(self._shown)
        if environment_of(row) == VERIFIERS:
            # Two splits of a taskset differ in their settings, and may still share a task.
            row[VERIFIERS] = row[VERIFIERS]["taskset"].get("id")
        for name in [name for name in row if fields.is_among(name, _NESTING)]:
            if isinstance(inner := fields.parsed(row[name]), dict):
                del row[name]
                row = inner | row
        # A `source` is where a task comes from, unless a `target` makes it the text to translate.
        skipped = (*_LABELS, *_ASKING, *(() if "target" in self.task.fields else ("source",)))
        row = {name: value for name, value in row.items() if not fields.is_among(name, skipped)}
        row["system"] = self._system or None
        return {
            fields.fold(name): _digest(fields.parsed(value))
            for name, value in row.items()
            if value is not None
        }

    @cached_property
    def _shown(self) -> Json:
        with fields.located(self.task.origin):
            return hiding.without_solutions(self.task.fields)


def decisive(setting: Setting) -> Setting:
    """Return the fields that are known to make another task of the same question."""
    return {name: value for name, value in setting.items() if fields.is_among(name, _DECISIVE)}


def _text(message: Json) -> str:
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text", part) if isinstance(part, dict) else part for part in parts)
    return "\n".join(text if isinstance(text, str) else repr(text) for text in texts)


def _digest(value: object) -> bytes:
    return xxh3_128_digest(orjson.dumps(value, default=str, option=orjson.OPT_SORT_KEYS))
