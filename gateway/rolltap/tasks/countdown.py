"""Grades Countdown: reach a target with each number used once. The expression is read, never run."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction

from rolltap.chat import Json
from rolltap.tasks import answers
from rolltap.tasks.fields import BadField, as_text, find_list, find_text

_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_SPELLINGS = {"\u00d7": "*", "\u00f7": "/", "\u2212": "-", "\\times": "*", "\\cdot": "*", "\\div": "/"}
_EXPRESSION = re.compile(r"[0-9+\-*/() ]{1,200}")
_WHOLE = re.compile(r"-?[0-9]{1,18}")


class Countdown:
    def __init__(self, task: Json) -> None:
        numbers = [as_text(number) for number in find_list(task, ("nums",)) or []]
        target = find_text(task, ("target",)) or ""
        if not numbers or not all(map(str.isdecimal, numbers)) or not _WHOLE.fullmatch(target):
            raise BadField("it needs whole numbers in `nums` and `target`, such as [3, 5, 7] and 22.")
        self.numbers, self.target = sorted(map(int, numbers)), int(target)

    async def score(self, reply: str) -> float:
        text = " ".join(answers.formula(reply).strip("$").split()).partition("=")[0].strip()
        for spelling, symbol in _SPELLINGS.items():
            text = text.replace(spelling, symbol)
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
