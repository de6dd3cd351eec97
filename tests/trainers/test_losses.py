"""The losses against worked examples, and the logprobs that they are given."""

import numpy as np
import pytest
import torch
import transformers

from rolltap.errors import SetupError
from rolltap.train_config import Local, TrainConfig
from rolltap_trainers import select
from rolltap_trainers.local import logprobs as scoring
from rolltap_trainers.local import loss
from rolltap_trainers.metrics import Comparison, ratio_metrics
from rolltap_trainers.selection import minibatches
from tests.support.tables import row, table

RATIOS = [1.1, 1.3, 0.7, 1.3]


def gradient(name, ratios=RATIOS, old_ratios=RATIOS, advantages=(1.0, 1, -1, -1), **settings):
    """Return a loss's gradient for the logprobs of two rows of two tokens."""
    recorded = torch.tensor([-1.0, -2, -3, -4])
    trainer = (recorded + torch.tensor(ratios).log()).requires_grad_()
    tokens = loss.Tokens(
        trainer,
        recorded + torch.tensor(old_ratios).log(),
        recorded,
        torch.tensor(advantages),
        torch.tensor([0, 0, 1, 1]),
        TrainConfig(backend=Local(), loss=name, **settings).clip_range,
    )
    loss.resolve(name)(tokens).sum().backward()
    return trainer.grad.tolist()


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("ppo", {}, [-1.1, 0, 0, 1.3]),
        ("ppo", {"clip_high": 0.4}, [-1.1, -1.3, 0, 1.3]),
        ("cispo", {}, [-1.1, -1.3, 0.7, 1.3]),
        ("cispo", {"clip_high": 0.2}, [-1.1, -1.2, 0.7, 1.2]),
        ("gspo", {}, [-(1.43**0.5)] * 2 + [0.91**0.5] * 2),
        ("gspo", {"clip": 0.1}, [0, 0] + [0.91**0.5] * 2),
        ("dppo", {"clip": 0.01, "clip_high": 0.038}, [-1.1, 0, 0, 1.3]),
        ("dppo", {"ratios": [1, 1, 148, 1]}, [-1, -1, 5, 1]),
        ("tis", {"ratios": [1, 1, 148, 1], "old_ratios": [1, 1, 148, 1]}, [-1, -1, 2, 1]),
        ("tis", {}, [-1.1, -1.3, 0.7, 1.3]),
        ("tis", {"ratios": [3, 1.3, 1, 0.55], "old_ratios": [3, 1, 1, 0.5]}, [-2, 0, 1, 0.55]),
    ],
)
def test_gradients(name, settings, expected):
    assert gradient(name, **settings) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["ppo", "cispo", "gspo", "tis", "dppo"])
def test_the_tokens_of_one_row_keep_their_own_advantages(name):
    on_policy = [1.0] * 4
    assert gradient(name, on_policy, on_policy, advantages=[2.0, -1, -1, 3]) == [-2, 1, 1, -3]


def test_gspo_clips_a_token_by_its_rows_ratio_and_its_own_advantage():
    values = gradient("gspo", advantages=[2.0, -1, -1, 3], clip=0.1)
    assert values == pytest.approx([0, 1.43**0.5, 0.91**0.5, -3 * 0.91**0.5])


def test_the_kl_estimate_is_capped_as_in_verl_and_slime():
    values = loss.kl_divergence(torch.tensor([-1.0, -2, -200]), torch.tensor([-1.0, -1, -1]))
    assert values.tolist() == pytest.approx([0, np.e - 2, 10])


def reinforce(tokens):
    return -tokens.advantages * tokens.trainer_logprobs


def already_summed(tokens):
    return reinforce(tokens).sum()


def test_a_loss_of_ones_own():
    assert gradient(f"{__name__}:reinforce") == [-1, -1, 1, 1]
    with pytest.raises(SetupError, match="one loss for each token"):
        gradient(f"{__name__}:already_summed")


@pytest.mark.parametrize(("name", "share"), [("ppo", 0.75), ("gspo", 0), ("tis", 0), ("cispo", 0)])
def test_the_clip_fraction_is_of_the_ratio_that_the_loss_clips(name, share):
    logs = np.log(np.array(RATIOS, np.float32)).reshape(2, 2)
    rows = [Comparison(values, values, np.zeros(2, np.float32), np.zeros(2, bool)) for values in logs]
    assert ratio_metrics(rows, TrainConfig(backend=Local(), loss=name))["clip_fraction"] == share


def test_each_minibatch_is_a_mean_over_whole_rollouts():
    rows = [row(name, number, prompt=3 + number) for number, name in enumerate("abcde")]
    parts = minibatches(select(table(*rows, row("a", 0, trained=7))).rows, 2)
    names = [{row.session_id for row in part} for part in parts]
    assert sorted(map(len, names)) == [2, 3] and not names[0] & names[1]
    assert [sum(row.weight * row.trained_tokens for row in part) for part in parts] == pytest.approx([1, 1])


SIZES = {"vocab_size": 100, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5, "eos_token_id": 1}


def model_and_batch(config):
    torch.manual_seed(0)
    rows = select(
        table(row("a", 1, trained=9), row("b", 0, trained=4, prompt=6), row("c", 1, trained=9))
    ).rows
    return transformers.AutoModelForCausalLM.from_config(config), scoring.MicroBatch.of(rows, "cpu")


@pytest.mark.parametrize(
    "config",
    [
        transformers.LlamaConfig(**SIZES),
        transformers.GraniteConfig(**SIZES, logits_scaling=4.0),
        transformers.CohereConfig(**SIZES, logit_scale=0.25),
        transformers.Gemma2Config(**SIZES, head_dim=8, final_logit_softcapping=1.0),
    ],
    ids=lambda config: config.model_type,
)
def test_logprobs_in_chunks_are_the_models_own_and_no_logits_are_kept(config, monkeypatch):
    monkeypatch.setattr(scoring, "_LOGITS_AT_ONCE", 300)
    model, batch = model_and_batch(config)
    whole = (model(batch.ids).logits[:, :-1] / 0.7).log_softmax(-1).gather(2, batch.ids[:, 1:, None])
    expected = whole[batch.loss_mask[:, 1:]][:, 0]
    logit_counts, saved = [], []
    model.lm_head.register_forward_hook(lambda _, __, logits: logit_counts.append(logits.numel()))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    ):
        values = scoring.logprobs(model, batch, 0.7)
    assert values.tolist() == pytest.approx(expected.tolist(), abs=1e-5)
    ours, theirs = (torch.autograd.grad(side.sum(), model.parameters()) for side in (values, expected))
    assert all(a.allclose(b, atol=1e-4) for a, b in zip(ours, theirs, strict=True))
    assert max(logit_counts) == 300
    assert not [tensor for tensor in saved if tensor.shape == (3, 100)]


def test_a_model_that_changes_its_logits_in_an_unknown_way_is_refused():
    model, batch = model_and_batch(transformers.LlamaConfig(**SIZES))
    model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits * 2))
    with pytest.raises(SetupError, match="changes its logits"):
        scoring.logprobs(model, batch, 1)
