"""Loads the one-turn Python categories of the Berkeley Function Calling Leaderboard, version 3."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

from rolltap.errors import SetupError
from rolltap.tasks.hub import download_folder, fixed_order, no_such_split
from rolltap.tasks.task import Task, TaskSet
from rolltap.utils.json import Json

CATEGORIES = ("simple", "multiple", "parallel", "parallel_multiple", "irrelevance")
LIVE_CATEGORIES = tuple(f"live_{category}" for category in CATEGORIES)
# BFCL writes Python's names where JSON Schema has others.
_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}

logger = logging.getLogger("rolltap")


@dataclass(frozen=True)
class Bfcl:
    name: str
    categories: tuple[str, ...]
    category = "tools"
    source = "gorilla-llm/Berkeley-Function-Calling-Leaderboard"
    grader = "calls"
    gated = False

    @property
    def splits(self) -> list[str]:
        return ["test"]

    def load(self, split: str, limit: int | None, seed: int) -> TaskSet:
        if split != "test":
            raise no_such_split(self.name, split)
        tasks = []
        for category in self.categories:
            try:
                tasks += self._tasks(category)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise SetupError(
                    f"{self.source} ({category}) is not of the expected shape ({error!r}). "
                    "The data set may have changed: export it to a task file instead."
                ) from error
        usable = [task for task in tasks if _offers_its_tools(task.fields)]
        if unusable := len(tasks) - len(usable):
            logger.warning("%d rows of %s lack their tools, and are left out.", unusable, self.source)
        chosen = [usable[index] for index in fixed_order(len(usable))[:limit]]
        return TaskSet(self.name, split, chosen, self.grader)

    def _tasks(self, category: str) -> list[Task]:
        file = f"BFCL_v3_{category}.json"
        # No tool fits these questions, so they have no file of answers.
        expects_calls = not category.endswith("irrelevance")
        answers = self._rows(f"possible_answer/{file}") if expects_calls else []
        truths = {_number(row): row["ground_truth"] for row in answers}
        tasks = []
        for line, row in enumerate(self._rows(file), 1):
            [messages] = row["question"]
            fields = {
                "messages": messages,
                "tools": list(map(_tool, row["function"])),
                "expected_calls": [
                    {"name": _tool_name(name), "accepted": accepted}
                    for call in (truths[_number(row)] if expects_calls else ())
                    for name, accepted in call.items()
                ],
                "category": category,
            }
            origin = f"{self.source}, {file}, line {line}"
            tasks.append(Task(f"bfcl-{_number(row)}", fields, origin, files=(download_folder(self.source),)))
        return tasks

    def _rows(self, file: str) -> list[Json]:
        """Return a file's rows. `datasets` cannot load them, because their schemas differ from row to row."""
        from huggingface_hub import hf_hub_download

        try:
            path = hf_hub_download(self.source, file, repo_type="dataset")
        except Exception as error:  # The request to the hub, whose errors share no base class.
            reason = " ".join(str(error).split()).rstrip(".")
            raise SetupError(
                f"Cannot load {self.source}: {reason}. Check the connection to huggingface.co."
            ) from error
        return [json.loads(line) for line in Path(path).read_bytes().splitlines() if line.strip()]


def _offers_its_tools(task: Json) -> bool:
    offered = {tool["function"]["name"] for tool in task["tools"]}
    return bool(offered) and all(call["name"] in offered for call in task["expected_calls"])


def _number(row: Json) -> str:
    """Return an ID up to its first dash. What follows can differ between a question and its answer."""
    return str(row["id"]).partition("-")[0]


def _tool(function: Json) -> Json:
    described = function | {
        "name": _tool_name(function["name"]),
        "parameters": _schema(function["parameters"]),
    }
    return {"type": "function", "function": described}


def _tool_name(name: str) -> str:
    """Return a name that providers accept. They refuse dots."""
    return name.replace(".", "_")


def _schema(schema: Json) -> Json:
    converted = dict(schema)
    if "type" in schema:
        converted["type"] = _TYPES.get(schema["type"], schema["type"])
    if "items" in schema:
        converted["items"] = _schema(schema["items"])
    if "properties" in schema:
        converted["properties"] = {name: _schema(part) for name, part in schema["properties"].items()}
    return converted
