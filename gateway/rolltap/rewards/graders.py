"""Holds the built-in graders of text. Each is made from a task, and refuses one that it cannot check."""

import ast
import operator
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from importlib.util import find_spec

from rolltap.errors import missing_extra
from rolltap.rewards.choice_reading import Options
from rolltap.rewards.maths_reading import reference_values, reply_values
from rolltap.rewards.maths_values import SHORT_WORDS, Value
from rolltap.rewards.scoring_pool import SCORING_POOL
from rolltap.tasks import answers, fields, generated
from rolltap.tasks.fields import BadField, as_text, find, find_list, find_text
from rolltap.utils.json import Json

_INTEGER = re.compile(r"-?(?:\d{1,100}|[1-9]\d{0,2}(?:,\d{3}){1,30})(?:\.0+)?", re.ASCII)
_DECIMAL = re.compile(r"-?\d+\.\d+")
_DECIMAL_COMMA = re.compile(r"-?(?:\d+,\d\d?|0,\d+)")
_DOLLARS = re.compile(r"\\?\$[\d,.]+")
_CLOCK = re.compile(r"0?(\d\d?:[0-5]\d)")
_QUOTES = str.maketrans("\u2018\u2019\u02bc\u2010\u2011\u2013\u2212", "'''----")
# Punctuation stays where it can carry meaning: beside a digit, as a sign, and in names such as .NET.
_SILENT_MARKS = re.compile(
    r"(?<=[^\W\d])[.'](?!\d)|(?<=\d)[.'](?![\d.])|(?<!\w)'(?=[^\W\d])|[\"\u201c\u201d]"
)
_SPACING_MARKS = re.compile(r"(?<=[^\W\d]{2})-(?=[^\W\d])|(?<=[^\W\d])-(?=[^\W\d]{2})|(?<=\w)[,:;!?](?= |$)")
_ARTICLE = re.compile(r"(?<!\S)the (?=\S)|(?<!\S)an? (?=\w\w)")
_INITIALS = re.compile(r"(?<=\b[^\W\d]) (?=[^\W\d](?!\S))")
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
    if isinstance(truth := find(task, fields.ANSWER), bool):
        aliases = [*aliases, "yes" if truth else "no"]
    return [_answer(task), *(fields.as_text(alias) for alias in aliases if alias is not None)]


def _plain(answer: str) -> str:
    text = answers.undecorated(unicodedata.normalize("NFC", answer)).casefold()
    return re.sub(r"^(?:the|an?) (?=\w\w)", "", text)


def _normalised(answer: str) -> str:
    """Drop case, articles and punctuation, as trivia sets do, but keep what tells two answers apart."""
    text = answers.undecorated(unicodedata.normalize("NFC", answer).translate(_QUOTES)).casefold()
    # Code and formulas are compared as they are.
    if re.search(r"[=_\\^<>\[\]{}]|\w\(", text):
        return text
    words = " ".join(_SPACING_MARKS.sub(" ", _SILENT_MARKS.sub("", text)).split())
    return _ARTICLE.sub("", _INITIALS.sub("", words))


def _says(reply: str, accepted: set[str]) -> bool:
    """Say whether the reply, or the answer that it states, is one of these normalised texts."""
    stated = answers.stated(reply)
    return any(_normalised(text) in accepted for text in {stated, answers.without_reason(stated), reply})


class Exact:
    def __init__(self, task: Json) -> None:
        self.accepted = {_normalised(answer) for answer in _accepted(task)} - {""}

    async def score(self, reply: str) -> float:
        return float(_says(reply, self.accepted))


class F1:
    """This grader scores the overlap of words, as SQuAD and HotpotQA measure it."""

    def __init__(self, task: Json) -> None:
        self.accepted = _accepted(task)

    async def score(self, reply: str) -> float:
        stated = answers.stated(reply)
        readings = {answers.undecorated(text) for text in (stated, answers.without_reason(stated))}
        return max(self._overlap(given, answer) for given in readings for answer in self.accepted)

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
        words = text.casefold().translate(_QUOTES).translate(_PUNCTUATION).split()
        return [word for word in words if word not in ("a", "an", "the")]


class Math:
    def __init__(self, task: Json) -> None:
        answer = _answer(task)
        final = answers.marked(answer)
        self.answer = (answer if final is None else final).strip()
        if not self.answer or "\n" in self.answer.replace("\\\\\n", ""):
            raise BadField("its `answer` has no final result. Give that alone, after ####, or in \\boxed{}.")
        text = answers.undecorated(self.answer)
        is_date = text[:1].isdigit() and answers.NOT_MATHS.fullmatch(text)
        self.values = [] if is_date or text.lower() in SHORT_WORDS else reference_values(answer)
        if _DOLLARS.fullmatch(text):
            self.values = [replace(value, unit="dollar") for value in self.values]
        maths = " ".join(value.latex for value in self.values)
        if answers.NOT_MATHS.fullmatch(text) and "\\" not in maths and " " in text:
            self.values = []
        self.variables = "".join(re.findall(r"\\[a-zA-Z]+|([a-zA-Z])", maths))

    async def score(self, reply: str) -> float:
        if not self.values:
            return float(_says(reply, {_normalised(self.answer)}))
        given = reply_values(reply, self.variables)
        if not given or any(_differ_in(name, self.values, given) for name in ("unit", "direction")):
            return 0.0
        expected, offered = (_distinct(values) for values in (self.values, given))
        if expected == offered:
            return 1.0
        if len(expected) == 1:
            if clock := _CLOCK.fullmatch(expected[0]):
                return float(
                    all(
                        text.rpartition("=")[2].strip(" ").lstrip("0") == clock[1].lstrip("0")
                        for text in offered
                    )
                )
            if all(map(_INTEGER.fullmatch, expected + offered)):
                return float(len({Fraction(text.replace(",", "")) for text in expected + offered}) == 1)
            expected, offered = _with_points(expected, offered), _with_points(offered, expected)
        return await SCORING_POOL.score("math", answer=expected, given=offered)


def _distinct(values: list[Value]) -> list[str]:
    return list(dict.fromkeys(value.latex for value in values))


def _differ_in(name: str, expected: list[Value], given: list[Value]) -> bool:
    """Say whether both sides name a unit, or a direction, and the reply names another."""
    ours, theirs = ({getattr(value, name) for value in values} - {""} for values in (expected, given))
    return bool(ours and theirs - ours)


def _with_points(texts: list[str], others: list[str]) -> list[str]:
    """Read 2,74 as a decimal if it is compared with one. Otherwise it is a list."""
    if not all(map(_DECIMAL.fullmatch, others)):
        return texts
    return [text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text for text in texts]


class MultipleChoice:
    def __init__(self, task: Json) -> None:
        self.options = Options(fields.choices(task), _plain)
        answer = _answer(task).strip()
        # A bare number could count from 0 or from 1, or be an option's text.
        letter = None if isinstance(find(task, fields.ANSWER), int) else self.options.named_by(answer)
        if letter is None:
            raise BadField(
                f"its answer {answer!r:.40} does not single out an option. "
                f"Write the option's letter, A to {self.options.letters[-1]}."
            )
        self.answer = letter

    async def score(self, reply: str) -> float:
        return float(self.options.picked_in(reply) == self.answer)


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
