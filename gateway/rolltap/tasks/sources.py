"""Reads which task sets a user named, and their weights."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

from rolltap.errors import SetupError
from rolltap.tasks.loading import TaskSource, is_benchmark

# This is one set of tasks, or several: a list of them, each alone or with its weight, or a dict of weights.
TaskSources: TypeAlias = TaskSource | Sequence[TaskSource | tuple[TaskSource, float]] | Mapping[Any, float]

_SCHEME = re.compile(r"^[a-z]+:")
# In `gym/gcd:max_value=50` or `openenv:http://host/?level=2`, the number belongs to the option before it.
_OPTION = re.compile(r"[:,?&] *[A-Za-z_][\w.-]*$")


class Weighted(NamedTuple):
    source: TaskSource
    weight: float = 1.0


def weighted_sources(sources: TaskSources) -> list[Weighted]:
    """Return each set that was given, with its weight."""
    if isinstance(sources, str):
        return [_from_text(sources)]
    if isinstance(sources, Mapping) and sources and all(map(_is_pair, sources.items())):
        return [_weighted(*pair) for pair in sources.items()]
    if _is_pair(sources):
        return [_weighted(*cast(tuple[TaskSource, float], sources))]
    if not isinstance(sources, list | tuple) or not sources or not all(map(_is_entry, sources)):
        return [Weighted(cast(TaskSource, sources))]
    return [weighted for entry in sources for weighted in weighted_sources(entry)]


def _from_text(text: str) -> Weighted:
    name, equals, written = text.rpartition("=")
    if not equals or _exists(text) or (_OPTION.search(_SCHEME.sub("", name)) and not _exists(name)):
        return Weighted(text)
    try:
        weight = float(written)
    except ValueError:
        if _exists(name) or (is_benchmark(name) and ":" not in name):
            raise SetupError(f"The weight in {text!r} is not a number. Write it like {name}=2.") from None
        return Weighted(text)
    return _weighted(name.rstrip(), weight)


def _weighted(source: TaskSource, weight: float) -> Weighted:
    if not 0 < weight < math.inf:
        name = source if isinstance(source, str | os.PathLike) else "a list of tasks"
        raise SetupError(f"The weight of {name} is {weight:g}. Give a number above 0, or leave the set out.")
    return Weighted(source, float(weight))


def _exists(path: str) -> bool:
    return Path(path).expanduser().exists()


def _is_entry(entry: object) -> bool:
    return _is_source(entry) or _is_pair(entry)


def _is_pair(entry: object) -> bool:
    if not isinstance(entry, list | tuple) or len(entry) != 2:
        return False
    return _is_source(entry[0]) and isinstance(entry[1], Real) and not isinstance(entry[1], bool)


def _is_source(source: object) -> bool:
    """Say whether something stands for a set of tasks, as opposed to one task or a stray value."""
    if isinstance(source, list | tuple):
        return all(isinstance(row, Mapping) for row in source)
    return isinstance(source, os.PathLike | Iterable) and not isinstance(source, Mapping | bytes)
