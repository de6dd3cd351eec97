"""The built-in graders of text. Each is made from a task's fields, and refuses one that it cannot check."""

import ast
import operator
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from importlib.util import find_spec

from rolltap.errors import missing_extra
from rolltap.rewards.scoring_pool import SCORING_POOL
from rolltap.tasks import answers, benchmarks, fields
from rolltap.tasks.fields import BadField, as_text, find, find_list, find_text
from rolltap.utils.json import Json

_INTEGER = re.compile(r"-?(?:\d{1,100}|[1-9]\d{0,2}(?:,\d{3}){1,30})", re.ASCII)
_DECIMAL = re.compile(r"[-+]?\d{1,100}(?:\.\d{1,100})?(?:[eE][-+]?\d{1,2})?")
_LETTER = re.compile(r"(?:[Oo]ption )?\(?([A-Za-z])(?:\)?|[.:)]\** (.*))")
_ANOTHER_LETTER = re.compile(r"\b[A-Z][.)](?: |$)|\b(?:or|and) \(?[A-Z]\b")
_PUNCTUATION = str.maketrans("", "", string.punctuation)
_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_SYMBOLS = {"\u00d7": "*", "\u00f7": "/", "\u2212": "-", "\\times": "*", "\\cdot": "*", "\\div": "/"}
_EXPRESSION = re.compile(r"[0-9+\-*/() ]{1,200}")
_WHOLE = re.compile(r"-?[0-9]{1,18}")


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


class Math:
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
        if answers.NOT_MATHS.fullmatch(self.answer):
            return float(_plain(stated) == _plain(self.answer))
        if _INTEGER.fullmatch(self.answer) and _INTEGER.fullmatch(stated):
            return float(int(stated.replace(",", "")) == int(self.answer.replace(",", "")))
        if stated == self.answer:
            return 1.0
        return await SCORING_POOL.score("math", answer=self.answer, given=given, reply=reply)


class MultipleChoice:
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
        if not whole or task["generator"] not in benchmarks.NAMES:
            raise BadField("it is not a task of a gym/ benchmark. Choose another --evaluator.")

    @staticmethod
    def require_library() -> None:
        if find_spec("reasoning_gym") is None:
            raise missing_extra("benchmarks", "The reasoning-gym grader")

    async def score(self, reply: str) -> float:
        given = answers.stated(reply)
        return await SCORING_POOL.score("gym", given=given, **self.task) if given else 0.0


class Countdown:
    def __init__(self, task: Json) -> None:
        numbers = [as_text(number) for number in find_list(task, ("nums",)) or []]
        target = find_text(task, ("target",)) or ""
        if not numbers or not all(map(str.isdecimal, numbers)) or not _WHOLE.fullmatch(target):
            raise BadField("it needs whole numbers in `nums` and `target`, such as [3, 5, 7] and 22.")
        self.numbers = sorted(map(int, numbers))
        self.target = int(target)

    async def score(self, reply: str) -> float:
        text = " ".join(answers.formula(reply).strip("$").split()).partition("=")[0].strip()
        for written, symbol in _SYMBOLS.items():
            text = text.replace(written, symbol)
        if not _EXPRESSION.fullmatch(text):
            return 0.0
        used: list[int] = []
        try:
            value = _value(ast.parse(text, mode="eval").body, used)
        except (SyntaxError, ValueError, ZeroDivisionError):
            return 0.0
        return float(value == self.target and sorted(used) == self.numbers)


def _value(node: ast.expr, used: list[int]) -> Fraction:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        used.append(node.value)
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_value(node.left, used), _value(node.right, used))
    raise ValueError("not one of the four operations")
