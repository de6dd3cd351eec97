"""Finds the answer in a reply or a task. This runs on the event loop, so it all takes linear time."""

import re

from rolltap.tasks.fences import fenced_blocks
from rolltap.tasks.fields import as_text, fold
from rolltap.tasks.statements import (
    HEDGE,
    REASON,
    SENTENCE_END,
    Statement,
    ends_in_hedge,
    final_statements,
    statements,
    without_retracted,
)

RESULT_KEYS = ("answer", "response", "output", "result", "content", "text", "completion", "message")
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf)|mbox) ?\{([^{}]*)\}")
_LATEX_SPACE = re.compile(r"\\[ ,;:]|\\q?quad\b")
# As maths, a word is a product of letters, equal to its anagrams, and a date is a subtraction.
NOT_MATHS = re.compile(r"(?=.*[^\W\d_]{3})[^\d\\^+*/=(]+|\d+([-/.:])\d+\1\d+")
_HEDGE_FOLLOWS = re.compile(
    rf"(?:\W|\\[a-z]+|(?:but|though|although|it)\b){{0,20}}{HEDGE.pattern}", re.IGNORECASE
)
_EXPLANATION = re.compile(rf",? (?=(?:because|since) )|, (?={REASON})|{SENTENCE_END.pattern}")
_FULL_STOP = re.compile(r"(?<=\S)\.\*{0,2}(?=\s)")
_SCALE_FOLLOWS = re.compile(r"(?:\W|\\text){0,12}(?:hundred|thousand|dozen|[a-z]{1,6}illion)\w*\}?")
_MATHS_DELIMITER = re.compile(r"^\\[(\[]|\\[)\]]$")


def reply_text(result: object) -> str | None:
    """Return the text in what an agent returned: a string, a number, or a dict or message that holds one."""
    if isinstance(result, str | int | float):
        return as_text(result)
    if isinstance(result, dict):
        values = {fold(str(key)): value for key, value in result.items()}
        texts = (reply_text(values.get(key)) for key in RESULT_KEYS)
        return next((text for text in texts if text is not None), None)
    if isinstance(result, list):
        parts = [part.get("text") for part in result if isinstance(part, dict)]
        texts_only = [part for part in parts if isinstance(part, str)]
        return "".join(texts_only) if texts_only else None
    return None


def without_thinking(reply: str) -> str:
    """Remove the thinking, even if it was cut off, because a guess made there is not an answer."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def after_thinking(reply: str) -> str:
    """Remove only the thinking with which a reply begins. Whatever follows is shown to its reader."""
    thinking, closing_tag, rest = reply.partition("</think>")
    # A template may have written the opening tag.
    if thinking.lstrip().startswith("<think>") or (closing_tag and "<think>" not in thinking):
        return rest
    return reply


def marked(text: str) -> str | None:
    """Return the last answer that is in tags, in a box or after `####`. Boxes that go together are a list."""
    group = final_statements(text, lambda statement: statement.is_marked)
    return _joined(group) if group else None


def last_box(text: str) -> str | None:
    """Return what the last box holds, which is how MATH's solutions give their answer."""
    boxes = [statement.text for statement in statements(text) if statement.kind == "box"]
    return boxes[-1] if boxes else None


def is_set_apart(text: str) -> bool:
    """Say whether a text marks its answer, names it, or has it in a block of code."""
    return "```" in text or bool(statements(text))


def stated(text: str) -> str:
    """Return the last answer that the text states, or else all of it. A hedge beside it gives ""."""
    text = without_retracted(text)
    group = final_statements(text, lambda statement: bool(statement.text))
    if not group:
        return text.strip()
    last = group[-1]
    is_alternative = len(group) == 1 and last.kind == "box" and ends_in_hedge(last.before)
    return "" if is_alternative or _HEDGE_FOLLOWS.match(last.after) else _joined(group)


def without_reason(answer: str) -> str:
    """Return the answer without the clause or sentence that explains it, unless that hedges."""
    explanation = _EXPLANATION.search(answer)
    rest = answer[explanation.end() :] if explanation else ""
    # A word or two after a full stop may be a second guess.
    is_reason = len(SENTENCE_END.split(rest, maxsplit=1)[0].split()) > 2 and not HEDGE.search(rest)
    return answer[: explanation.start()] if explanation and is_reason else answer


def before_cut(reply: str) -> str:
    """Return the part of a cut-off reply that may be graded, or "" if there is none.

    That part ends with the last answer that is completely stated, or with the last closed block of code.
    """
    text = without_thinking(reply)
    ends = [block.end for block in fenced_blocks(text) if block.is_closed]
    ends += [
        end
        for statement in (statements(text) if without_retracted(text) == text else ())
        if statement.text and not statement.is_denial and (end := _complete_end(statement, text))
    ]
    if not ends or _HEDGE_FOLLOWS.match(text, max(ends)):
        return ""
    thinking, closing_tag, _ = reply.rpartition("</think>")
    return thinking + closing_tag + text[: max(ends)]


def undecorated(answer: str) -> str:
    """Remove emphasis, quotes and a closing full stop. Signs stay: -5 is not 5, and C++ is not C."""
    marks = "*`\"'\u201c\u201d "
    text = " ".join(without_text_commands(answer).split())
    bare = _MATHS_DELIMITER.sub("", text.lstrip(marks).rstrip(marks + ".!")).strip()
    if len(bare) > 2 and bare[0] == bare[-1] == "$":
        bare = bare[1:-1]
    return bare or text


def without_text_commands(text: str) -> str:
    """Replace LaTeX's commands for text and spaces with what they show."""
    return _LATEX_SPACE.sub(" ", _TEXT_COMMAND.sub(r"\1", _TEXT_COMMAND.sub(r"\1", text)))


def formula(text: str) -> str:
    """Return the stated answer as maths, in which 5! and f' keep their marks."""
    return stated(text).lstrip("*` ").rstrip("*`. ")


def _joined(group: list[Statement]) -> str:
    return ", ".join(dict.fromkeys(statement.text for statement in group))


def _complete_end(statement: Statement, text: str) -> int | None:
    """Return where the statement ends, or None if the cut may have taken some of it."""
    if statement.is_closed:
        scale = _SCALE_FOLLOWS.match(statement.after)
        return statement.end + (scale.end() if scale else 0)
    full_stop = _FULL_STOP.search(text, len(text.rstrip()) - len(statement.text))
    return full_stop.end() if full_stop else None
