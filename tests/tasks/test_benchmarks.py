"""Tests benchmarks by name. Hub data sets go through `datasets`, from made-up files of the same shape."""

import json
import sys
from dataclasses import replace

import datasets
import huggingface_hub.constants
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

from rolltap.cli.eval import benchmarks
from rolltap.errors import SetupError
from rolltap.rewards.evaluators import choose_grader
from rolltap.tasks.benchmarks import BENCHMARKS
from rolltap.tasks.generated import LEFT_OUT, NAMES, SEED_RANGE
from rolltap.tasks.loading import load_tasks, training_tasks
from rolltap.tasks.task import prompt_messages
from tests.rewards.test_code import run_locally
from tests.support.vision import noise, opened

GSM = {"question": "Q?", "answer": "600 * 2 = <<600*2=1200>>1200\n#### 1,200"}, "\\boxed{1200}"
AIME = {"problem_idx": 1, "problem": "Q?", "answer": 70}, "\\boxed{070}"
HMMT = {"problem_idx": 1, "problem": "Q?", "answer": "\\frac{1}{4}"}, "\\boxed{0.25}"
OPTIONS = {"text": ["red", "blue"], "label": ["1", "2"]}
ARC = {"question": "Q?", "choices": OPTIONS, "answerKey": "2"}, "Answer: B"
WRONG = {f"Incorrect Answer {number}": f"red {number}" for number in (1, 2, 3)}
DISTRACTORS = {f"distractor{number}": f"red {number}" for number in (1, 2, 3)}
CONTEXT = {"title": ["Sky"], "sentences": [["It is blue.", " Mostly."]]}
SAMPLES = {
    "gsm8k": GSM,
    "gsm8k-platinum": GSM,
    "svamp": ({"Body": "Some pens.", "Question": "Q?", "Answer": 27.0}, "\\boxed{27}"),
    "math-500": ({"problem": "Q?", "answer": "\\left( 3, \\frac{\\pi}{2} \\right)"}, "\\boxed{(3,\\pi/2)}"),
    "math": (
        {
            "problem": "Q?",
            "level": "Level 1",
            "solution": "So $x = \\boxed{\\frac{2}{4}}$ or $\\boxed{\\frac{1}{2}}$.",
        },
        "\\boxed{0.5}",
    ),
    "aime-2024": ({"Problem": "Q?", "Answer": 33}, "\\boxed{33}"),
    "aime-2025": AIME,
    "aime-2026": AIME,
    "hmmt-feb-2025": HMMT,
    "hmmt-nov-2025": HMMT,
    "countdown": ({"nums": [3, 5, 7], "target": 22}, "<answer>3 * 5 + 7</answer>"),
    "mmlu": ({"question": "Q?", "choices": list("wxyz"), "answer": 2}, "Answer: C"),
    "mmlu-pro": ({"question": "Q?", "options": list("qrstuvwxyz"), "answer": "J"}, "Answer: J"),
    "commonsense-qa": ARC,
    "gpqa-diamond": ({"Question": "Q?", "Correct Answer": "blue\n", **WRONG}, "Answer: blue"),
    "arc-easy": ARC,
    "arc-challenge": ARC,
    "openbookqa": ({"question_stem": "Q?", "choices": OPTIONS, "answerKey": "1"}, "Answer: A"),
    "sciq": ({"question": "Q?", "correct_answer": "blue", **DISTRACTORS}, "Answer: blue"),
    "hotpotqa": ({"question": "Q?", "answer": "light blue", "context": CONTEXT}, "Answer: Light blue."),
    "triviaqa": ({"question": "Q?", "answer": {"value": "Mumbai", "aliases": ["Bombay"]}}, "Answer: Bombay"),
    "nq-open": ({"question": "q", "answer": ["Mumbai", "Bombay"]}, "Answer: Bombay"),
    "humaneval": (
        {
            "prompt": 'import math\n\ndef root(x):\n    """The square root."""\n',
            "canonical_solution": "    return math.sqrt(x)\n",
            "test": "def check(candidate):\n    assert candidate(9) == 3\n",
            "entry_point": "root",
        },
        "```python\ndef root(x):\n    return math.sqrt(x)\n```",
    ),
    "mbpp": (
        {"text": "Q.", "code": "f = abs", "test_list": ["assert f(x) == 2"], "test_setup_code": "x = -2"},
        "```python\ndef f(x):\n    return abs(x)\n```",
    ),
}
GENERATED = [name for name in BENCHMARKS if name.startswith("gym/")]


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """`datasets` takes a folder of the repository's name for the repository."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def publish(name, rows, schema=None):
        entry = BENCHMARKS[name]
        folder = tmp_path / entry.source
        folder.mkdir(parents=True)
        sizes = ({entry.test: 1} if entry.test else {}) | ({entry.train: 2} if entry.train else {})
        for split, copies in sizes.items():
            pq.write_table(pa.Table.from_pylist(rows * copies, schema), folder / f"{split}.parquet")
        files = [{"split": split, "path": f"{split}.parquet"} for split in sizes]
        card = {"configs": [{"config_name": entry.config or "default", "data_files": files}]}
        (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")

    return publish


@pytest.mark.parametrize("name", [name for name in BENCHMARKS if name in SAMPLES])
async def test_a_hub_benchmark_loads_and_grades(publish, name):
    row, right = SAMPLES[name]
    publish(name, [row])
    tasks = load_tasks(name, limit=5)
    (task,) = tasks.tasks
    assert prompt_messages(task) == [{"role": "user", "content": task.fields["prompt"]}]
    assert task.fields["answer"]
    grade = choose_grader(tasks, None, run_locally)
    assert await grade(task.fields, right) == 1
    assert await grade(task.fields, "Answer: 999") == 0


def test_every_hub_benchmark_is_tested():
    bfcl = [name for name in BENCHMARKS if name.startswith("bfcl")]
    assert BENCHMARKS.keys() == {*SAMPLES, *GENERATED, *bfcl, "geometry3k", "deepscaler", "ifeval"}


async def test_the_vision_benchmark_asks_with_its_diagram(publish):
    features = datasets.Features(
        images=[datasets.Image()], problem=datasets.Value("string"), answer=datasets.Value("string")
    )
    row = {
        "images": [{"bytes": noise(1), "path": None}],
        "problem": "<image>Find x.",
        "answer": "2 \\sqrt { 5 }",
    }
    publish("geometry3k", [row], features.arrow_schema)
    tasks = load_tasks("geometry3k")
    image, text = prompt_messages(tasks.tasks[0])[0]["content"]
    assert opened(image["image_url"]["url"]).tobytes() == opened(noise(1)).tobytes()
    assert text["text"].startswith("Find x.\n")
    grade = choose_grader(tasks, None, run_locally)
    assert [await grade(tasks.tasks[0].fields, f"\\boxed{{\\sqrt{{{n}}}}}") for n in (20, 5)] == [1, 0]


def test_splits_limits_and_shuffles(publish):
    publish("sciq", [SAMPLES["sciq"][0]] * 20)

    def letters(**options):
        return [task.fields["answer"] for task in load_tasks("sciq", **options).tasks]

    assert set(letters()) == set("ABCD")
    assert letters(limit=7) == letters()[:7] != letters(limit=7, seed=1)
    assert len(letters(split="train")) == 40


def test_a_changed_or_unreachable_data_set_is_explained(publish):
    publish("gsm8k", [{"text": "Q?"}])
    with pytest.raises(SetupError, match=r"openai/gsm8k \(test\), row 1: .*columns are text"):
        load_tasks("gsm8k")
    with pytest.raises(SetupError, match="HF_TOKEN"):
        load_tasks("gpqa-diamond")


@pytest.mark.parametrize(("name", "module"), [("gsm8k", "datasets"), ("gym/gcd", "reasoning_gym")])
def test_a_missing_library_names_the_extra(monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SetupError, match="`benchmarks` extra"):
        load_tasks(name)


@pytest.mark.real
@pytest.mark.parametrize("name", GENERATED)
async def test_a_generated_benchmark_passes_its_own_answer_and_no_nonsense(name, tmp_path):
    tasks = load_tasks(name, limit=3)
    grade = choose_grader(tasks, None, None)
    trace = tmp_path / "evaluated"
    for task in tasks.tasks:
        fields = orjson.loads(orjson.dumps(task.fields))
        assert fields == task.fields
        assert await grade(fields, f"<answer>{fields['answer']}</answer>") == 1
        for nonsense in ("banana?", "", "nan", f"open({str(trace)!r}, 'w')"):
            assert await grade(fields, f"<answer>{nonsense}</answer>") == 0
    assert not trace.exists()


@pytest.mark.real
def test_generated_splits_and_seeds_are_apart():
    def prompts(**options):
        return {task.fields["prompt"] for task in load_tasks("gym/gcd", limit=20, **options).tasks}

    assert prompts() == prompts(split="test")
    assert len(prompts() | prompts(split="train") | prompts(seed=1) | prompts(seed=1, split="train")) == 80


@pytest.mark.real
def test_a_set_for_training_holds_out_its_own_tasks_and_leaves_out_rows_with_no_answer(publish, caplog):
    rows = [{"problem": f"Q{n}?", "answer": str(n) if n else "", "solution": ""} for n in range(41)]
    publish("deepscaler", rows)
    train, validation = training_tasks("deepscaler", None, None, None, 0)
    assert (len(train.tasks), len(validation.tasks), train.grader) == (72, 4, "math")
    assert "2 rows of agentica-org/DeepScaleR-Preview-Dataset have no answer" in caplog.text
    with pytest.raises(SetupError, match="pass --split train"):
        load_tasks("deepscaler")
    publish("math-500", [{"problem": "Q7?", "answer": "7"}])
    assert len(training_tasks("deepscaler", "math-500", None, None, 0).train.tasks) == 78


@pytest.mark.real
def test_a_limit_samples_a_sorted_set_evenly_and_always_alike(publish):
    subjects = [name for name in ("Algebra", "Geometry") for _ in range(30)]
    publish("math", [{"problem": name, "solution": "\\boxed{1}"} for name in subjects])
    few = load_tasks("MATH", limit=10).tasks
    assert {task.fields["question"] for task in few} == set(subjects)
    assert few == load_tasks("math", seed=5).tasks[:10]


@pytest.mark.real
async def test_a_generators_difficulty_is_set_in_its_name():
    tasks = load_tasks("gym/chain_sum:min_terms=7, max-terms=7,max_digits=1", limit=5)
    assert tasks.name == "gym/chain_sum:max_digits=1,max_terms=7,min_terms=7"
    assert {json.loads(task.fields["puzzle"])["num_terms"] for task in tasks.tasks} == {7}
    assert tasks.tasks[0].id != load_tasks("gym/chain_sum", limit=1).tasks[0].id
    fields = tasks.tasks[0].fields
    assert await choose_grader(tasks, None, None)(fields, f"<answer>{fields['answer']}</answer>") == 1
    sums = load_tasks('gym/basic_arithmetic:operators=["*","+"],allow_parentheses=false', limit=20).tasks
    assert set("".join(task.fields["question"] for task in sums)) & set("*+/(") == set("*+")


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gym/chain_sum:max_term=5", "no field `max_term`. Did you mean max_terms.*min_terms=2, "),
        ("gym/chain_sum:max_terms=many", "`max_terms` cannot be many. Expected `int`"),
        ("gym/chain_sum:min_terms=9", "cannot make its tasks: max_terms must be >= min_terms"),
        ("gym/chain_sum:seed=1", "Use --seed"),
        ("gym/chain_sum:hard", "Cannot read 'hard'"),
        ("gym/chain_sum:max_terms=3,max_terms=4", "Give each field once"),
        ("gsm8k:hard=1", "gsm8k takes no options"),
        ("gym/sudoku:min_empty=3", "gym/sudoku is one of reasoning-gym's generators that are left out"),
        ("gym/chain_sun:max_terms=3", "Did you mean gym/chain_sum"),
    ],
)
def test_a_wrong_name_or_option_is_explained(name, message):
    with pytest.raises(SetupError, match=message):
        load_tasks(name)


@pytest.mark.real
def test_each_generator_is_offered_or_left_out_and_takes_its_defaults_as_they_are_shown():
    from reasoning_gym.factory import DATASETS

    assert DATASETS.keys() == NAMES | LEFT_OUT and NAMES.isdisjoint(LEFT_OUT)
    for generator in sorted(NAMES):
        with pytest.raises(SetupError, match="Its fields are") as error:
            load_tasks(f"gym/{generator}:nonsense=1")
        shown = str(error.value).partition("Its fields are ")[2].removesuffix(".")
        spelled_out, plain = (load_tasks(f"gym/{generator}{end}", limit=1) for end in (f":{shown}", ""))
        assert spelled_out.tasks[0].fields["prompt"] == plain.tasks[0].fields["prompt"], generator


def test_the_command_lists_every_benchmark():
    app = typer.Typer()
    app.command()(benchmarks)
    listed = json.loads(CliRunner().invoke(app, ["--json"]).output)
    assert len(listed) > 50 and sum(entry["source"] != "reasoning-gym" for entry in listed) >= 15
    table = CliRunner().invoke(app).output.splitlines()
    assert [line.split()[0] for line in table[1:]] == [entry["name"] for entry in listed]


@pytest.mark.real
@pytest.mark.parametrize("name", ["mmlu", "mmlu-pro"])
def test_a_limit_takes_from_every_subject_of_mmlu(publish, name):
    subjects = ["Algebra"] * 30 + ["Virology"] * 30
    publish(name, [SAMPLES[name][0] | {"question": subject} for subject in subjects])
    assert {task.fields["question"] for task in load_tasks(name, limit=10).tasks} == set(subjects)


@pytest.mark.real
async def test_two_benchmarks_keep_their_own_graders_in_training_and_validation(publish):
    publish("gsm8k", [GSM[0]])
    publish("hotpotqa", [SAMPLES["hotpotqa"][0]])
    replies = {"gsm8k": "\\boxed{1200.0}", "hotpotqa": "Answer: blue"}
    for names in (list(replies), list(replies)[::-1]):
        train, validation = training_tasks(*names, None, None, 0)
        grade = choose_grader(replace(train, tasks=train.tasks + validation.tasks), None, None)
        rewards = {
            part.name: await grade(part.tasks[0].fields, replies[part.name]) for part in (train, validation)
        }
        assert rewards == {"gsm8k": 1, "hotpotqa": pytest.approx(2 / 3)}


@pytest.mark.real
def test_a_benchmark_validates_on_its_train_split_unless_it_is_named_for_validation():
    def numbers(tasks):
        return [int(task.id.rpartition("-train-")[2]) - SEED_RANGE for task in tasks.tasks]

    assert list(map(numbers, training_tasks("gym/gcd", None, 2, 3, 0))) == [[2, 3, 4], [0, 1]]
    assert numbers(training_tasks("gym/gcd", None, None, 3, 0).validation) == list(range(100))
    # This is how a run that was stored with validation on the test split resumes.
    train, validation = training_tasks("gym/gcd", "gym/gcd", 100, 3, 0)
    assert train == load_tasks("gym/gcd", split="train", limit=3)
    assert validation == load_tasks("gym/gcd", limit=100)


@pytest.mark.real
def test_a_small_benchmark_holds_out_a_tenth(publish):
    publish("gsm8k", [{"question": f"Q{n}?", "answer": f"#### {n}"} for n in range(20)])
    train, validation = training_tasks("gsm8k", None, None, None, 0)
    assert [task.id for task in validation.tasks] == [f"gsm8k-train-{n}" for n in range(4)]
    assert len(train.tasks) == 32
    with pytest.raises(SetupError, match="gsm8k has only 40 to train on"):
        training_tasks("gsm8k", None, 40, None, 0)
