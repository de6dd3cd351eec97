"""Chooses the grader that fits a task's answer, and refuses answers that no grader could check."""

import re
from collections.abc import Sequence

from rolltap.tasks import chats, fields
from rolltap.tasks.answers import NOT_MATHS, marked, reply_text
from rolltap.tasks.calls import EXPECTED_CALLS
from rolltap.tasks.fields import BadField, find, located
from rolltap.tasks.references import standard_fields
from rolltap.tasks.task import Task
from rolltap.utils.json import Json

# This stands in for a grader's name where each task gets the grader that fits it.
BY_TASK = "fitting"
GRADERS = ("math", "choice", "exact", "f1", "countdown", "reasoning-gym", "code", "ifeval", "calls")

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_CELL_ERROR = re.compile(r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!|ERROR!|#{2,})|Err:\d{3}")
# AIME's answers are padded to three digits.
_PADDED = re.compile(r"0(?:\d|\d{3,})")
_MISSING = re.compile(r"(?i)n/a|n\.a\.|nan|null|tbd|todo|not[ _]?found|proof|[-?\u2013\u2014]+")
# A file of maths answers may hold these, which are no numbers, or could be either of two.
_DOUBTFUL = [
    (_MISSING, "stands for a missing one. Fill it in, or delete the task"),
    (
        re.compile(rf"(?i)\d\d?[-/]{_MONTH}(?:[-/]\d+)?|{_MONTH}[-/]\d+"),
        "is a date, which a spreadsheet may have made of a fraction. Format the column as text",
    ),
    (
        re.compile(r"\(\W?[\d.]+\)|\([$€£][\d,.]+\)"),
        "may be negative, as in accounts. Write it without brackets",
    ),
    (_PADDED, "begins with a zero. Leave that out"),
]
_FUNCTION = re.compile(r"(?<![a-z])(?:sqrt|(?:arc)?(?:sin|cos|tan)|log|exp)(?=[ (\d])")
_ALGEBRA = re.compile(r"\b[a-z]{1,2}\)? ?[-+*/^=<>] ?\(?[a-z]\b|[\u00bc-\u00be\u03c0\u221a\u221e]")
_QUANTITY = re.compile(r"[-$€£]?\d[\d,./]*(?: [a-z]+){1,2}")
_NAME_WITH_DIGITS = re.compile(r"[A-Z]+\d[A-Z\d]*(?:-[A-Z][A-Z\d]*)?|\d+ (?!Hz|Pa)[A-Z][a-z]+")


def fitting_grader(tasks: Sequence[Task]) -> str | None:
    """Return the grader that all the tasks get, `BY_TASK` if they differ, or None if none has one."""
    names = set(graders_of(tasks))
    # An unknown name is refused only if grading comes to it, and is never taken for code to import.
    if len(names) > 1 or not names <= {*GRADERS, None}:
        return BY_TASK
    return next(iter(names), None)


def graders_of(tasks: Sequence[Task]) -> list[str | None]:
    """Return each task's grader. Among maths answers, one such as `n/a` gets `math`, which refuses it."""
    names = []
    doubtful = []
    maths_lead = 0
    for index, task in enumerate(tasks):
        with located(task.origin):
            standard = standard_fields(task.fields, keep_working=True)
            names.append(name := _grader(standard))
            if name in ("math", "exact") and not fields.has(standard, fields.GRADER):
                answer = fields.as_text(find(standard, fields.ANSWER)).strip()
                maths_lead += 1 if name == "math" or _MISSING.fullmatch(answer) else -1
                doubtful += [index] if _doubt(answer) else []
    for index in doubtful if maths_lead >= 0 else ():
        names[index] = "math"
    return names


def grader_of(task: Json) -> str | None:
    """Return the grader that a task's `grader` field names, or else the one that fits its answer."""
    return _grader(standard_fields(task, keep_working=True))


def check_as_saved(task: Json, grader: str) -> None:
    """Refuse an answer that a spreadsheet has mangled, or that the grader would have to guess at."""
    answer = find(task, fields.ANSWER)
    if not isinstance(answer, str):
        return
    answer = answer.strip()
    if _CELL_ERROR.fullmatch(answer):
        raise BadField(f"its answer {answer!r} is a spreadsheet's error. Mend that cell.")
    if grader == "math" and (problem := _doubt(answer)):
        raise BadField(
            f"its answer {answer!r:.40} {problem}. To compare it as text, set its `grader` to exact, or pass "
            "--evaluator exact."
        )


def has_tests(task: Json) -> bool:
    return any(fields.fold(name).startswith("test") and "assert" in str(task[name]) for name in task)


def _doubt(answer: str) -> str | None:
    return next((problem for pattern, problem in _DOUBTFUL if pattern.fullmatch(answer)), None)


def _grader(task: Json) -> str | None:
    if (named := find(task, fields.GRADER)) is not None:
        return str(named).strip().lower()
    if fields.has(task, EXPECTED_CALLS):
        return "calls"
    answer = find(task, fields.ANSWER)
    # A model's code runs only if the user asks for that, and its text cannot be compared.
    if answer is None or isinstance(answer, list | dict) or has_tests(task):
        return None
    if fields.has(task, ("generator",)) and fields.has(task, ("puzzle",)):
        return "reasoning-gym"
    if fields.has(task, ("nums",)) and fields.has(task, ("target",)):
        return "countdown"
    text = fields.as_text(answer).strip()
    result = marked(text)
    if fields.parsed(find(task, fields.CHOICES)) or _lists_option(task, result or text):
        return "choice"
    # Only `exact` reads aliases, and only `math` finds the result of a worked solution.
    if fields.parsed(find(task, ("aliases",))):
        return "exact"
    return "math" if result or _is_maths(text) else "exact"


def _lists_option(task: Json, answer: str) -> bool:
    """Say whether an answer is the letter of an option that the question's own text lists."""
    if not re.fullmatch("[A-Z]", answer):
        return False
    named_chat = chats.find_chat(task)
    asked = chats.asking_part(named_chat[1])[-1:] if named_chat else []
    question = reply_text(asked[0] if asked else find(task, fields.PROMPT)) or ""
    return {"A", "B", answer} <= set(re.findall(r"(?<!\w)([A-Z])[.:)]", question))


def _is_maths(answer: str) -> bool:
    if any(pattern.fullmatch(answer) for pattern in (NOT_MATHS, _PADDED, _MISSING, _NAME_WITH_DIGITS)):
        return False
    if re.search(r"\\[a-z]{2}", answer) or _QUANTITY.fullmatch(answer):
        return True
    symbols, functions = _FUNCTION.subn("", answer)
    has_maths = functions or re.search(r"\d", symbols) or _ALGEBRA.search(symbols)
    return bool(has_maths) and not re.search(r"[^\W\d]{3}", symbols)
