"""The built-in graders of text. Each is made from a task's fields, and refuses one that it cannot check."""

import re
import string
import unicodedata
from collections import Counter
from decimal import Decimal
from importlib.util import find_spec

from rolltap.chat import Json
from rolltap.errors import SetupError, missing_extra
from rolltap.tasks import answers, fields, generated
from rolltap.tasks.fields import BadField, find, find_list, find_text
from rolltap.tasks.task import Task
from rolltap.tasks.workers import WORKERS

_INTEGER = re.compile(r"-?(?:\d{1,100}|[1-9]\d{0,2}(?:,\d{3}){1,30})", re.ASCII)
# As maths, a word is a product of letters, equal to its anagrams, and a date is a subtraction.
_NOT_MATHS = re.compile(r"(?=.*[^\W\d_]{3})[^\d\\^+*/=(]+|\d+([-/.:])\d+\1\d+")
_DECIMAL = re.compile(r"[-+]?\d{1,100}(?:\.\d{1,100})?(?:[eE][-+]?\d{1,2})?")
_LETTER = re.compile(r"(?:[Oo]ption )?\(?([A-Za-z])(?:\)?|[.:)]\** (.*))")
_ANOTHER_LETTER = re.compile(r"\b[A-Z][.)](?: |$)|\b(?:or|and) \(?[A-Z]\b")
_PUNCTUATION = str.maketrans("", "", string.punctuation)
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_CELL_ERROR = re.compile(r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!|ERROR!|#{2,})|Err:\d{3}")
# AIME's answers are padded to three digits.
_PADDED = re.compile(r"0(?:\d|\d{3,})")
# What a file of maths answers may hold that is no number, or could be either of two.
_DOUBTFUL = [
    (
        re.compile(r"(?i)n/a|n\.a\.|nan|null|tbd|todo|[-?\u2013\u2014]+"),
        "stands for a missing one. Fill it in",
    ),
    (
        re.compile(rf"(?i)\d\d?[-/]{_MONTH}(?:[-/]\d+)?|{_MONTH}[-/]\d+"),
        "is a date, which a spreadsheet may have made of a fraction. Format the column as text",
    ),
    (
        re.compile(r"\(\W?[\d.]+\)|\([$€£][\d,.]+\)"),
        "may be negative, as in accounts. Write it without brackets",
    ),
    (_PADDED, "begins with a zero. Leave that out, or compare text with --evaluator exact"),
]


def _answer(task: Json) -> str:
    if (answer := find_text(task, fields.ANSWER)) is None:
        raise BadField("it has no answer to compare with. Fill in `answer`.")
    return answer


def _accepted(task: Json) -> list[str]:
    aliases = find_list(task, ("aliases",)) or []
    return [_answer(task), *(fields.as_text(alias) for alias in aliases if alias is not None)]


def _plain(answer: str) -> str:
    text = answers.undecorated(unicodedata.normalize("NFC", answer)).casefold()
    return re.sub(r"^(?:the|an?) (?=\w\w)", "", text)


def _written_out(answer: str) -> str:
    """A spreadsheet's 1.2E+03 as 1200, in ASCII digits."""
    return format(Decimal(answer), "f") if _DECIMAL.fullmatch(answer) else answer


class Exact:
    def __init__(self, task: Json) -> None:
        self.accepted = {_plain(answer) for answer in _accepted(task)} - {""}

    async def score(self, reply: str) -> float:
        return float(_plain(answers.stated(reply)) in self.accepted or _plain(reply) in self.accepted)


class F1:
    """The overlap of words, as SQuAD and HotpotQA measure it."""

    def __init__(self, task: Json) -> None:
        self.accepted = _accepted(task)

    async def score(self, reply: str) -> float:
        given = answers.undecorated(answers.stated(reply))
        return max(self._overlap(given, answer) for answer in self.accepted)

    def _overlap(self, given: str, answer: str) -> float:
        ours, theirs = self._words(given), self._words(answer)
        if not theirs:
            return float(bool(given) and _plain(given) == _plain(answer))
        # "Yes and no" earns no part of "yes".
        if ours != theirs and any(words in (["yes"], ["no"]) for words in (ours, theirs)):
            return 0.0
        return 2 * (Counter(ours) & Counter(theirs)).total() / (len(ours) + len(theirs))

    @staticmethod
    def _words(text: str) -> list[str]:
        return [
            word for word in text.casefold().translate(_PUNCTUATION).split() if word not in ("a", "an", "the")
        ]


class Maths:
    def __init__(self, task: Json) -> None:
        answer = _answer(task)
        final = answers.marked(answer)
        self.answer = _written_out((answer if final is None else final).strip())
        if not self.answer or "\n" in self.answer.replace("\\\\\n", ""):
            raise BadField("its `answer` has no final result. Give that alone, after ####, or in \\boxed{}.")

    async def score(self, reply: str) -> float:
        stated = _written_out(answers.formula(reply))
        given = stated if _DECIMAL.fullmatch(stated) else answers.marked(reply)
        if not stated:
            return 0.0
        if _NOT_MATHS.fullmatch(self.answer):
            return float(_plain(stated) == _plain(self.answer))
        if _INTEGER.fullmatch(self.answer) and _INTEGER.fullmatch(stated):
            return float(int(stated.replace(",", "")) == int(self.answer.replace(",", "")))
        if stated == self.answer:
            return 1.0
        return await WORKERS.score("math", answer=self.answer, given=given, reply=reply)


class Choice:
    def __init__(self, task: Json) -> None:
        self.choices = [_plain(choice) for choice in fields.choices(task)]
        self.letters = string.ascii_uppercase[: len(self.choices) or None]
        answer = _answer(task).strip()
        # A bare number could count from 0 or from 1, or be an option's text.
        letter = None if isinstance(find(task, fields.ANSWER), int) else self._letter(answer)
        if letter is None:
            raise BadField(
                f"its answer {answer!r:.40} does not single out an option. "
                f"Write the option's letter, A to {self.letters[-1]}."
            )
        self.answer = letter

    async def score(self, reply: str) -> float:
        return float(self._letter(answers.stated(reply)) == self.answer)

    def _letter(self, answer: str) -> str | None:
        answer = answers.undecorated(answer)
        if (match := _LETTER.fullmatch(answer)) and (letter := match[1].upper()) in self.letters:
            rest = match[2] or ""
            own_text = bool(self.choices) and _plain(rest) == self.choices[self.letters.index(letter)]
            return letter if own_text or not _ANOTHER_LETTER.search(rest) else None
        text = _plain(answer)
        return self.letters[self.choices.index(text)] if self.choices.count(text) == 1 else None


class Gym:
    def __init__(self, task: Json) -> None:
        self.task = {name: task.get(name) for name in ("generator", "question", "answer", "puzzle")}
        whole = all(isinstance(value, str) for value in self.task.values())
        if not whole or task["generator"] not in generated.NAMES:
            raise BadField("it is not a task of a gym/ benchmark. Choose another --evaluator.")

    @staticmethod
    def require_library() -> None:
        if find_spec("reasoning_gym") is None:
            raise missing_extra("benchmarks", "The reasoning-gym grader")

    async def score(self, reply: str) -> float:
        given = answers.stated(reply)
        return await WORKERS.score("gym", given=given, **self.task) if given else 0.0


def check_as_saved(task: Json, grader: str) -> None:
    """Refuse an answer that was spoilt on its way into a file, or that the grader would have to guess at."""
    answer = find(task, fields.ANSWER)
    if not isinstance(answer, str):
        return
    answer = answer.strip()
    if _CELL_ERROR.fullmatch(answer):
        raise BadField(f"its answer {answer!r} is a spreadsheet's error. Mend that cell.")
    for pattern, problem in _DOUBTFUL if grader == "math" else ():
        if pattern.fullmatch(answer):
            raise BadField(f"its answer {answer!r:.40} {problem}.")


def fitting_grader(tasks: list[Task]) -> str | None:
    """The grader for a file's tasks, judged by their answers."""
    found = []
    for task in tasks:
        try:
            found.append(find(task.fields, fields.ANSWER))
        except BadField as error:
            raise SetupError(f"{task.origin}: {error}") from None
    given = [answer for answer in found if answer is not None]
    if not given or any(isinstance(answer, list | dict) for answer in given):
        return None
    if all(fields.has(task.fields, ("nums",)) and fields.has(task.fields, ("target",)) for task in tasks):
        return "countdown"
    if all(fields.has(task.fields, fields.CHOICES) for task in tasks):
        return "choice"
    return "math" if 2 * sum(_is_maths(fields.as_text(answer)) for answer in given) >= len(given) else "exact"


def _is_maths(answer: str) -> bool:
    final = (answers.marked(answer) or answer).strip()
    if _NOT_MATHS.fullmatch(final) or _PADDED.fullmatch(final):
        return False
    return bool(
        re.search(r"\\[a-z]{2}", final) or (re.search(r"\d", final) and not re.search(r"[^\W\d]{3}", final))
    )
