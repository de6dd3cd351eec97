"""Reads a rubric: the criteria by which a judge scores a rollout."""

import tomllib
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from rolltap.errors import SetupError

_Text = Annotated[str, Meta(pattern=r"\S")]


class Criterion(Struct, frozen=True, forbid_unknown_fields=True):
    name: _Text
    text: _Text
    weight: Annotated[float, Meta(gt=0, le=1e9)] = 1
    # From the worst to the best.
    choices: Annotated[tuple[_Text, ...], Meta(min_length=2)] = ("no", "yes")

    def score(self, verdict: str) -> float:
        """From 0 to 1. Raises ValueError if it is none of the choices."""
        folded = [_fold(choice) for choice in self.choices]
        if _fold(verdict) not in folded:
            raise ValueError(f"{verdict!r:.80} is no choice of `{self.name}`")
        return folded.index(_fold(verdict)) / (len(folded) - 1)


class _Rubric(Struct, forbid_unknown_fields=True):
    criteria: Annotated[list[Criterion], Meta(min_length=1)]


def load_rubric(name: str) -> list[Criterion]:
    path = Path(name)
    if path.suffix.lower() not in (".toml", ".json"):
        raise SetupError(f"The rubric {name} must be a .toml or a .json file.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        values = tomllib.loads(text) if path.suffix.lower() == ".toml" else msgspec.json.decode(text)
        criteria = msgspec.convert(values, _Rubric).criteria
    except UnicodeDecodeError:
        raise SetupError(f"The rubric {name} is not UTF-8. Save it as that.") from None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise SetupError(
            f"Cannot read the rubric {name}: {error}. It needs `criteria`, each with a `name` and a `text`."
        ) from None
    for names in ([one.name for one in criteria], *(one.choices for one in criteria)):
        if len(set(map(_fold, names))) < len(names):
            raise SetupError(f"The rubric {name} has one of these twice: {', '.join(names)}. Rename it.")
    return criteria


def _fold(text: str) -> str:
    return text.strip().casefold()
