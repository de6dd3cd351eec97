"""Lists the benchmarks by name: data sets on the Hugging Face hub, and reasoning-gym's generators."""

import difflib
from collections.abc import Callable
from string import ascii_uppercase

from rolltap.errors import SetupError
from rolltap.tasks import fields, generated
from rolltap.tasks.answers import last_box
from rolltap.tasks.bfcl import CATEGORIES, LIVE_CATEGORIES, Bfcl
from rolltap.tasks.generated import GENERATORS, Generated
from rolltap.tasks.hub import Hub
from rolltap.tasks.hub_rows import (
    ChoiceRows,
    CompetitionRows,
    CountdownRows,
    DiagramRows,
    HumanEvalRows,
    InstructionRows,
    MathRows,
    MbppRows,
    PassageRows,
    TriviaRows,
)
from rolltap.utils.json import Json


def _labelled(row: Json) -> tuple[list[str], int]:
    return row["choices"]["text"], row["choices"]["label"].index(row["answerKey"].strip())


def _right_first(*columns: str) -> Callable[[Json], tuple[list[str], int]]:
    return lambda row: ([row[column] for column in columns], 0)


_GSM = MathRows(("question",))
_ARC = ChoiceRows("question", _labelled)
_MMLU = ChoiceRows("question", lambda row: (row["choices"], row["answer"]))
_MMLU_PRO = ChoiceRows("question", lambda row: (row["options"], ascii_uppercase.index(row["answer"])))
_GPQA = ChoiceRows(
    "Question",
    _right_first("Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3"),
    shuffle=True,
)
_SCIQ = ChoiceRows(
    "question", _right_first("correct_answer", "distractor1", "distractor2", "distractor3"), shuffle=True
)
_OPENBOOK = ChoiceRows("question_stem", _labelled)
_TRIVIA = TriviaRows(lambda row: [row["answer"]["value"], *row["answer"]["aliases"]])
_NQ = TriviaRows(lambda row: row["answer"])
_MATH = CompetitionRows(lambda row: last_box(row["solution"]))
_DEEPSCALER = CompetitionRows(lambda row: row["answer"])

_HUB = [
    Hub("gsm8k", "maths", "openai/gsm8k", _GSM, "main", train="train"),
    Hub("gsm8k-platinum", "maths", "madrylab/gsm8k-platinum", _GSM, "main"),
    Hub("svamp", "maths", "ChilleD/SVAMP", MathRows(("Body", "Question"), "Answer"), train="train"),
    Hub("math", "maths", "DigitalLearningGmbH/MATH-lighteval", _MATH, train="train", is_sorted=True),
    Hub(
        "deepscaler",
        "maths",
        "agentica-org/DeepScaleR-Preview-Dataset",
        _DEEPSCALER,
        test=None,
        train="train",
        is_sorted=True,
    ),
    Hub("math-500", "maths", "HuggingFaceH4/MATH-500", MathRows()),
    Hub("aime-2024", "maths", "Maxwell-Jia/AIME_2024", MathRows(("Problem",), "Answer"), test="train"),
    Hub("aime-2025", "maths", "MathArena/aime_2025", MathRows(), test="train"),
    Hub("aime-2026", "maths", "MathArena/aime_2026", MathRows(), test="train"),
    Hub("hmmt-feb-2025", "maths", "MathArena/hmmt_feb_2025", MathRows(), test="train"),
    Hub("hmmt-nov-2025", "maths", "MathArena/hmmt_nov_2025", MathRows(), test="train"),
    Hub("countdown", "maths", "predibase/countdown", CountdownRows(), train="train"),
    Hub("mmlu", "knowledge", "cais/mmlu", _MMLU, "all", is_sorted=True),
    Hub("mmlu-pro", "knowledge", "TIGER-Lab/MMLU-Pro", _MMLU_PRO, is_sorted=True),
    Hub("commonsense-qa", "knowledge", "tau/commonsense_qa", _ARC, test="validation", train="train"),
    Hub("gpqa-diamond", "science", "Idavidrein/gpqa", _GPQA, "gpqa_diamond", test="train", gated=True),
    Hub("arc-easy", "science", "allenai/ai2_arc", _ARC, "ARC-Easy", train="train"),
    Hub("arc-challenge", "science", "allenai/ai2_arc", _ARC, "ARC-Challenge", train="train"),
    Hub("openbookqa", "science", "allenai/openbookqa", _OPENBOOK, "main", train="train"),
    Hub("sciq", "science", "allenai/sciq", _SCIQ, train="train"),
    Hub(
        "hotpotqa", "qa", "hotpotqa/hotpot_qa", PassageRows(), "distractor", test="validation", train="train"
    ),
    Hub("triviaqa", "qa", "mandarjoshi/trivia_qa", _TRIVIA, "rc.nocontext", test="validation", train="train"),
    Hub("nq-open", "qa", "google-research-datasets/nq_open", _NQ, test="validation", train="train"),
    Hub("humaneval", "code", "openai/openai_humaneval", HumanEvalRows()),
    Hub("mbpp", "code", "google-research-datasets/mbpp", MbppRows(), "full", train="train"),
    Hub("geometry3k", "vision", "hiyouga/geometry3k", DiagramRows(), train="train"),
    Hub("ifeval", "instructions", "google/IFEval", InstructionRows(), test="train"),
]
_BFCL = [
    Bfcl("bfcl", CATEGORIES),
    *(Bfcl(f"bfcl/{category.replace('_', '-')}", (category,)) for category in CATEGORIES),
    Bfcl("bfcl-live", LIVE_CATEGORIES),
]
_GENERATED = [Generated(name, category) for category, names in GENERATORS.items() for name in names.split()]

Benchmark = Hub | Bfcl | Generated
_ALL: list[Benchmark] = [*_HUB, *_BFCL, *_GENERATED]
BENCHMARKS = {entry.name: entry for entry in _ALL}
_BY_FOLDED_NAME = {fields.fold(entry.name): entry for entry in _ALL}
_LEFT_OUT = set(map(fields.fold, generated.LEFT_OUT))


def find_benchmark(text: str) -> Benchmark | None:
    """Return the benchmark that a text names, with any options after a colon, or None if it names none."""
    name, colon, options = text.partition(":")
    benchmark = _BY_FOLDED_NAME.get(fields.fold(name))
    if benchmark is None or not colon:
        return benchmark
    if not isinstance(benchmark, Generated):
        raise SetupError(f"{benchmark.name} takes no options. Leave out {colon + options!r}.")
    return benchmark.with_options(options)


def no_such_benchmark(text: str) -> SetupError:
    name = text.partition(":")[0].lower()
    if name.startswith(generated.PREFIX) and fields.fold(name.removeprefix(generated.PREFIX)) in _LEFT_OUT:
        return SetupError(
            f"{name} is one of reasoning-gym's generators that are left out, because their scorers are "
            "unsafe or pass wrong answers, or their tasks cannot be made quickly and repeatably. "
            "`rolltap benchmarks` lists the others."
        )
    close = difflib.get_close_matches(name, BENCHMARKS, n=3)
    hint = f"Did you mean {' or '.join(close)}? " if close else ""
    return SetupError(f"{text!r} is neither a file nor a benchmark. {hint}`rolltap benchmarks` lists them.")
