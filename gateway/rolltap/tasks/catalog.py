"""Every benchmark that has a name."""

from collections.abc import Callable
from string import ascii_uppercase

from rolltap.chat import Json
from rolltap.tasks.generated import GENERATORS, Generated
from rolltap.tasks.hub import Choice, Countdown, Diagrams, Hub, HumanEval, Maths, Mbpp, Passages, Trivia


def _labelled(row: Json) -> tuple[list[str], int]:
    return row["choices"]["text"], row["choices"]["label"].index(row["answerKey"].strip())


def _right_first(*columns: str) -> Callable[[Json], tuple[list[str], int]]:
    return lambda row: ([row[column] for column in columns], 0)


_GSM = Maths(("question",))
_ARC = Choice("question", _labelled)
_MMLU = Choice("question", lambda row: (row["choices"], row["answer"]))
_MMLU_PRO = Choice("question", lambda row: (row["options"], ascii_uppercase.index(row["answer"])))
_GPQA = Choice(
    "Question",
    _right_first("Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3"),
    shuffle=True,
)
_SCIQ = Choice(
    "question", _right_first("correct_answer", "distractor1", "distractor2", "distractor3"), shuffle=True
)
_OPENBOOK = Choice("question_stem", _labelled)
_TRIVIA = Trivia(lambda row: [row["answer"]["value"], *row["answer"]["aliases"]])
_NQ = Trivia(lambda row: row["answer"])

_HUB = [
    Hub("gsm8k", "maths", "openai/gsm8k", _GSM, "main", train="train"),
    Hub("gsm8k-platinum", "maths", "madrylab/gsm8k-platinum", _GSM, "main"),
    Hub("svamp", "maths", "ChilleD/SVAMP", Maths(("Body", "Question"), "Answer"), train="train"),
    Hub("math-500", "maths", "HuggingFaceH4/MATH-500", Maths()),
    Hub("aime-2024", "maths", "Maxwell-Jia/AIME_2024", Maths(("Problem",), "Answer"), test="train"),
    Hub("aime-2025", "maths", "MathArena/aime_2025", Maths(), test="train"),
    Hub("aime-2026", "maths", "MathArena/aime_2026", Maths(), test="train"),
    Hub("hmmt-feb-2025", "maths", "MathArena/hmmt_feb_2025", Maths(), test="train"),
    Hub("hmmt-nov-2025", "maths", "MathArena/hmmt_nov_2025", Maths(), test="train"),
    Hub("countdown", "maths", "predibase/countdown", Countdown(), train="train"),
    Hub("mmlu", "knowledge", "cais/mmlu", _MMLU, "all"),
    Hub("mmlu-pro", "knowledge", "TIGER-Lab/MMLU-Pro", _MMLU_PRO),
    Hub("commonsense-qa", "knowledge", "tau/commonsense_qa", _ARC, test="validation", train="train"),
    Hub("gpqa-diamond", "science", "Idavidrein/gpqa", _GPQA, "gpqa_diamond", test="train", gated=True),
    Hub("arc-easy", "science", "allenai/ai2_arc", _ARC, "ARC-Easy", train="train"),
    Hub("arc-challenge", "science", "allenai/ai2_arc", _ARC, "ARC-Challenge", train="train"),
    Hub("openbookqa", "science", "allenai/openbookqa", _OPENBOOK, "main", train="train"),
    Hub("sciq", "science", "allenai/sciq", _SCIQ, train="train"),
    Hub("hotpotqa", "qa", "hotpotqa/hotpot_qa", Passages(), "distractor", test="validation", train="train"),
    Hub("triviaqa", "qa", "mandarjoshi/trivia_qa", _TRIVIA, "rc.nocontext", test="validation", train="train"),
    Hub("nq-open", "qa", "google-research-datasets/nq_open", _NQ, test="validation", train="train"),
    Hub("humaneval", "code", "openai/openai_humaneval", HumanEval()),
    Hub("mbpp", "code", "google-research-datasets/mbpp", Mbpp(), "full", train="train"),
    Hub("geometry3k", "vision", "hiyouga/geometry3k", Diagrams(), train="train"),
]
_GENERATED = [Generated(name, category) for category, names in GENERATORS.items() for name in names.split()]

BENCHMARKS: dict[str, Hub | Generated] = {entry.name: entry for entry in _HUB}
BENCHMARKS.update({entry.name: entry for entry in _GENERATED})
