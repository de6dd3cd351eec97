"""Keeps account of the lessons that a run's weights have learned."""

from rolltap.store.lessons import Lesson, decode_lessons
from rolltap.store.runs import Run
from rolltap.utils.json_lines import JsonLines


class Ledger:
    """Keeps the lessons in order, and in a log with a line for each step.

    Args:
        steps: The number of steps that the weights have taken. The lines of later steps are dropped.
        learned: These lessons, oldest first, replace what the log says.
    """

    def __init__(self, run: Run, steps: int, learned: list[Lesson] | None) -> None:
        self._log = JsonLines(run.folder / "learned.jsonl", decode_lessons)
        lines = self._log.read()[:steps]
        self._log.replace(lines)
        self.lessons: list[Lesson] = []
        # For each rating or rollout, the lesson that was learned last, and how many times in a row.
        self._latest: dict[tuple[str, int | None], tuple[Lesson, int]] = {}
        self._count([lesson for line in lines for lesson in line] if learned is None else learned)

    def passes(self, lesson: Lesson) -> int:
        """Return how many times a lesson has been learned since its rewards last changed."""
        latest, count = self._latest.get((lesson.session, lesson.turn), (None, 0))
        return count if latest == lesson else 0

    def add(self, lessons: list[Lesson]) -> None:
        """Note the lessons of one step."""
        self._log.append(lessons)
        self._count(lessons)

    def _count(self, lessons: list[Lesson]) -> None:
        self.lessons += lessons
        for lesson in lessons:
            self._latest[lesson.session, lesson.turn] = (lesson, self.passes(lesson) + 1)
