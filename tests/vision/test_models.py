"""Images on the embedded engine and in the trainers, with tiny random models."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import rolltap
from rolltap.chat import ShownImage
from rolltap.engines.base import Generation
from rolltap.errors import SetupError
from rolltap.sampling import Sampling
from rolltap.store.images import read_image
from rolltap.vision.processor import load_processor
from rolltap_trainers import select
from rolltap_trainers.tinker.engine import TinkerEngine, datum
from tests.support import vision
from tests.support.commands import invoke
from tests.support.tables import row, table
from tests.support.vision import converse, noise, parts, qwen_gap
from tests.trainers.test_tinker import ready


@pytest.mark.parametrize(
    "hybrid", [False, pytest.param(True, marks=pytest.mark.real)], ids=["qwen3-vl", "qwen3.5"]
)
def test_sequences_with_other_images_share_a_batch_but_no_cache(tiny_qwen, tmp_path, hybrid):
    model = vision.make_qwen(tmp_path / "model", hybrid=True) if hybrid else tiny_qwen
    first, same_size, larger = noise(1), noise(2), noise(3, 160, 96)
    questions = [
        [parts(first, "What?"), "Why?", parts(larger), "Sure?"],
        [parts(first, "What?"), "How?"],
        [parts(same_size, "What?"), "Why?"],
        ["Hello", "Look", parts(larger, first)],
    ]
    with rolltap.Gateway(model, store=tmp_path) as gateway, ThreadPoolExecutor() as pool:
        rows = list(pool.map(lambda at: converse(gateway, f"s{at}", questions[at]), range(4)))
        # Alone and afterwards, this one meets the others' caches whatever the threads did.
        rows.append(converse(gateway, "late", [parts(noise(4), "What?")]))
    for one in rows:
        assert qwen_gap(model, one, [read_image(tmp_path, span["digest"]) for span in one["images"]]) < 1e-3
    assert qwen_gap(model, rows[2], [first]) > 1e-2


def test_the_local_trainer_learns_from_tasks_with_images(tiny_qwen, tmp_path):
    for seed in (1, 2):
        (tmp_path / f"{seed}.png").write_bytes(noise(seed, 96))
    (tmp_path / "tasks.csv").write_text("prompt,image\nWhat?,1.png\nAnd <image> here?,2.png\nNothing?,\n")
    (tmp_path / "rewards.py").write_text(
        "def size(task, result):\n    return sum(result['answer'].encode())\n"
    )
    flags = "--groups 3 --group-size 3 --max-tokens 3 --learning-rate 0.01 --steps 2 --val-size 0 --kl 0.1"
    own = ["--evaluator", f"{tmp_path}/rewards.py:size", "--store", tmp_path, "--output", tmp_path / "out"]
    invoke("train", tmp_path / "tasks.csv", "--model", tiny_qwen, *own, *flags.split())

    [path] = tmp_path.glob("runs/*/metrics.jsonl")
    steps = list(map(json.loads, path.read_text().splitlines()))
    assert [(step["rows"], step["logprob_gap_max"] < 1e-3) for step in steps] == [(9, True)] * 2
    assert steps[1]["kl"] > 1e-6
    assert rolltap.read(tmp_path)["images"].null_count == 6
    assert '"patch_size": 16' in (tmp_path / "out/preprocessor_config.json").read_text()


def test_a_model_that_cannot_see_stops_an_evaluation_instead_of_scoring_zero(tiny_model, tmp_path):
    task = {"prompt": "What?", "image": vision.url_of(noise(1)), "answer": "1"}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(task))
    with pytest.raises(SetupError, match="takes text only"):
        invoke("eval", tmp_path / "tasks.jsonl", "--model", tiny_model, "--store", tmp_path)


def test_a_processor_with_other_settings_refuses_a_row(tiny_qwen):
    processor = load_processor(tiny_qwen)
    ids = np.array([1, *[processor.placeholder_id] * 4, 2], np.int32)
    assert processor.pixels(ids, [ShownImage("", 1, 5, noise(1))]).keys() == {
        "pixel_values",
        "image_grid_thw",
    }
    with pytest.raises(SetupError, match="other tokens"):
        processor.pixels(ids, [ShownImage("", 1, 5, noise(1, 96))])


def two_images():
    spans = [{"digest": "a", "start": 1, "end": 3}, {"digest": "b", "start": 6, "end": 9}]
    made = row("a", 1, prompt=4, trained=7, images=spans) | {"loss_mask": [0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 1]}
    return select(table(made, row("b", 0))).rows[0]


def test_a_row_is_never_cut_inside_an_image():
    heads = [two_images().head(length) for length in (2, 7, 11)]
    assert [(len(head.token_ids), len(head.images)) for head in heads] == [(1, 0), (5, 1), (11, 2)]


async def test_tinker_gets_image_chunks_and_never_bare_placeholders():
    one = two_images()
    with pytest.raises(SetupError, match="has images"):
        datum(one)
    shown = tuple(ShownImage(span.digest, span.start, span.end, noise(span.start)) for span in one.images)
    made = datum(replace(one, images=shown))
    expected = [[10], (noise(1), "png", 2), [13, 14, 15], (noise(6), "png", 3), [19]]

    def chunks(prompt):
        return [(c.data, c.format, c.length) if c.type == "image" else list(c.tokens) for c in prompt.chunks]

    assert chunks(made.model_input) == expected
    assert made.model_input.length == len(made.loss_fn_inputs["target_tokens"].tolist())

    def sample(prompt, number, params):
        assert chunks(prompt) == expected
        return ready(
            SimpleNamespace(sequences=[SimpleNamespace(tokens=[2], logprobs=[-1], stop_reason="stop")])
        )

    engine = TinkerEngine(images=True)
    engine.policy = (SimpleNamespace(sample=sample), "0")
    generation = Generation("s", one.token_ids[:-1], Sampling(max_tokens=1), frozenset(), images=shown)
    assert [chunk.ids async for chunk in engine.generate(generation)] == [[2]]
