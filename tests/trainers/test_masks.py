"""The trainer scores a token among the IDs of its sampling mask."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers

import rolltap
from rolltap.errors import SetupError
from rolltap.sampling import Sampling
from rolltap_trainers import select
from rolltap_trainers.local import logprobs as scoring
from rolltap_trainers.local.logprobs import MicroBatch, logprobs
from rolltap_trainers.local.policy import Policy
from rolltap_trainers.metrics import ratio_metrics
from rolltap_trainers.rows import Masks, TurnSpan, rows_of
from tests.support import models
from tests.support.learning import rated_app
from tests.support.scripted import ScriptedEngine
from tests.support.updates import config_of, relative_error, row_of, saved_model

CPU = torch.device("cpu")
TOP_K = Sampling(temperature=0.7, top_k=5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("masks"))


@pytest.fixture(scope="module")
def model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


@torch.no_grad()
def sampled_row(model, seed):
    """Sample three turns of four tokens after one prompt. The second turn has no cut-off."""
    draw = np.random.default_rng(seed)
    ids, plain = list(range(3, 9)), [0.0] * 6
    masks, masked = [[]] * 6, [0.0] * 6
    for position in range(6, 18):
        logits = model(torch.tensor([ids])).logits[0, -1]
        kept = [] if 10 <= position < 14 else logits.topk(int(draw.integers(1, 6))).indices.tolist()
        token = int(draw.choice(kept or 64))
        ids.append(token)
        masks.append(kept)
        plain.append(float(logits.log_softmax(0)[token]))
        masked.append(float((logits[kept] / 0.7).log_softmax(0)[kept.index(token)]) if kept else 0.0)
    samplings = {6: TOP_K, 10: Sampling(temperature=1), 14: TOP_K}
    return replace(
        row_of(ids, 6),
        logprobs=np.float32(plain),
        turns=[TurnSpan(slice(start, start + 4), sampling=value) for start, value in samplings.items()],
        masks=Masks(np.int32(np.concatenate(masks)), np.int32(list(map(len, masks))), np.float32(masked)),
    )


@pytest.fixture(scope="module")
def rows(model):
    first, second, third = (sampled_row(model, seed).with_inexact_marked() for seed in range(3))
    return [first, second.head(16), third.without(np.arange(18) % 3 == 0)]


def expected_logprobs(model, row):
    logits = model(torch.tensor(row.token_ids)[None]).logits[0]
    masks = np.split(row.masks.ids, row.masks.sizes.cumsum())
    for position in np.flatnonzero(row.loss_mask):
        kept = masks[position].tolist()
        scaled = logits[position - 1] / (0.7 if kept else 1)
        yield scaled[row.token_ids[position]] - (scaled[kept] if kept else scaled).logsumexp(0)


def gradient(model, values):
    return torch.cat([part.flatten() for part in torch.autograd.grad(values.sum(), list(model.parameters()))])


@pytest.mark.parametrize("share_prefixes", [False, True])
@pytest.mark.parametrize("logits_at_once", [64 * 3, 1 << 25])
def test_logprobs_and_gradients_are_those_within_the_masks(
    model, rows, monkeypatch, share_prefixes, logits_at_once
):
    monkeypatch.setattr(scoring, "_LOGITS_AT_ONCE", logits_at_once)
    batch = MicroBatch.of(rows, CPU, share_prefixes=share_prefixes)
    actual = logprobs(model, batch, 1.0)
    expected = torch.stack([value for row in rows for value in expected_logprobs(model, row)])
    assert (batch.tree is not None) == share_prefixes
    assert not batch.constrained.any()
    assert torch.allclose(actual, batch.inference_logprobs, atol=1e-5)
    assert relative_error(gradient(model, actual), gradient(model, expected)) < 1e-4


def test_a_step_finds_no_gap_and_no_divergence_from_the_reference(folder, rows):
    config = config_of(folder, kl=0.1)
    result = Policy(config).step([rows])
    assert ratio_metrics(result.comparisons, config)["logprob_gap_max"] < 1e-5
    assert result.kl == pytest.approx(0, abs=1e-7)
    assert result.gradient_norms[0] > 0


def test_a_row_that_is_not_marked_is_scored_over_the_whole_vocabulary(model):
    row = sampled_row(model, 0)
    batch = MicroBatch.of([row], CPU)
    assert batch.inference_logprobs.tolist() == row.logprobs[6:].tolist()
    assert torch.allclose(logprobs(model, batch, 1.0), batch.inference_logprobs, atol=1e-5)


@pytest.mark.parametrize("settings", [{"presence_penalty": 1}, {"json_schema": "{}"}, {"temperature": 0}])
def test_masks_do_not_make_other_sampling_exact(model, settings):
    row = sampled_row(model, 0)
    turns = [row.turns[0]._replace(sampling=TOP_K.under(Sampling(**settings))), *row.turns[1:]]
    marked = replace(row, turns=turns).with_inexact_marked()
    assert np.flatnonzero(marked.inexact).tolist() == [6, 7, 8, 9]
    assert np.flatnonzero(marked.replayed_masks().sizes).tolist() == [8, 9, 10, 11]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """A store of four rated replies that were sampled with top-p."""
    path = tmp_path_factory.mktemp("app")
    server = ScriptedEngine(models.tokenizer(models.SMOLLM2), flags={"sampling_mask_max_tokens": 4096})
    with rated_app(models.SMOLLM2, path, server.url) as app:
        for number in range(4):
            server.say([500 + number, 600])
            app(number, number, top_p=0.9)
    server.close()
    return path


def test_a_store_of_top_p_replies_is_learned_from(store, fake_train, learner):
    [metrics] = fake_train(from_=store).metrics
    [rows] = learner.updates
    assert len(rows) == 4 and "inexact/top_p" not in metrics
    for row in rows:
        assert (row.replayed_masks().logprobs * 2).tolist() == row.logprobs[-3:].tolist()


def test_selected_rows_keep_their_plain_logprobs(store):
    table = rolltap.read(store)
    rows = select(table, "reinforce", keep_uniform=True).rows
    assert [row.logprobs.tolist() for row in rows] == table["logprobs"].to_pylist()
    assert [row.turns[0].inexact_parameter for row in rows] == ["top_p"] * 4


@pytest.mark.parametrize("damage", [lambda ids: ids[:-1], lambda ids: [7] * len(ids)])
def test_masks_that_do_not_fit_their_tokens_are_refused(store, damage):
    table = rolltap.read(store)
    row = table.to_pylist()[0]
    row["sampling_masks"]["ids"] = damage(row["sampling_masks"]["ids"])
    with pytest.raises(SetupError, match="sampling masks do not fit"):
        rows_of(pa.Table.from_pylist([row], table.schema))
