"""Shared prefixes are computed once, and give the gradient of plain rows."""

from contextlib import aclosing

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from rolltap.engines.embedded import models as loading
from rolltap_trainers.local import attention
from rolltap_trainers.local.batching import Batching
from rolltap_trainers.local.logprobs import MicroBatch, logprobs
from rolltap_trainers.local.policy import Policy
from rolltap_trainers.local.prefixes import PrefixTree
from rolltap_trainers.local.ranks import Ranks
from rolltap_trainers.metrics import pass_metrics
from tests.support.updates import (
    SIZES,
    config_of,
    forked_rows,
    moments,
    relative_error,
    row_of,
    saved_model,
)

CPU = torch.device("cpu")
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
NO_MAMBA = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "mamba_n_heads": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "depth": 1, "out_hidden_size": 32}
GEMMA4 = WINDOWS | {"global_head_dim": 16, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
# The last two layers take their keys and values from the first two.
GEMMA4 |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": WINDOWS["layer_types"] * 2}
# What each model needs besides its sizes. A model that is missing here needs nothing.
SETTINGS = {
    "gemma2": WINDOWS | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": WINDOWS,
    "gemma4_text": GEMMA4,
    "gpt_oss": WINDOWS | LOCAL_EXPERTS,
    "granite": {"attention_multiplier": 0.2},
    "granitemoe": LOCAL_EXPERTS,
    "granitemoehybrid": LOCAL_EXPERTS | NO_MAMBA,
    "mistral": {"sliding_window": 6},
    "mixtral": LOCAL_EXPERTS | {"sliding_window": 6},
    "olmo3": WINDOWS,
    "qwen2": WINDOWS | {"use_sliding_window": True},
    "qwen3": WINDOWS | {"use_sliding_window": True},
    "qwen3_moe": EXPERTS | {"use_sliding_window": True, "sliding_window": 6},
    "qwen3_vl_moe_text": MROPE | EXPERTS,
    "qwen3_vl_text": MROPE,
    "smollm3": WINDOWS | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
}
# Each vision model's language model, and its vision tower.
VISION_MODELS = {
    "gemma3": ("gemma3_text", VISION),
    "gemma4": ("gemma4_text", VISION | {"num_key_value_heads": 2, "head_dim": 8}),
    "mistral3": ("mistral", VISION | {"model_type": "pixtral"}),
    "qwen3_vl": ("qwen3_vl_text", QWEN_VISION),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", QWEN_VISION),
}
FAMILIES = [*(name for name in attention.MODEL_TYPES if "_vl_" not in name), *VISION_MODELS]
RECURRENT = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
RECURRENT |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}


def random_model(family):
    torch.manual_seed(0)
    if family not in VISION_MODELS:
        config = transformers.AutoConfig.for_model(family, **SIZES | SETTINGS.get(family, {}))
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    language, vision = VISION_MODELS[family]
    text = SIZES | SETTINGS[language] | {"model_type": language}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=dict(vision))
    return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")


def own_logprobs(model, row):
    ids = torch.tensor(row.token_ids, dtype=torch.long)
    values = model(input_ids=ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
    return values.gather(1, ids[1:, None])[row.loss_mask[1:] == 1, 0]


def gradient(model, values, batch):
    model.zero_grad()
    (values * batch.advantages).sum().backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


@pytest.mark.parametrize("seed", range(10))
def test_a_tree_has_each_prefix_once_and_a_path_for_each_row(seed):
    rows = forked_rows(seed)
    tree = PrefixTree.of(rows)
    prefixes = {tuple(row.token_ids[: end + 1]) for row in rows for end in range(len(row.token_ids))}
    assert len(tree.token_ids) == len(prefixes)
    for row, path in zip(rows, tree.paths, strict=True):
        assert tree.token_ids[path].tolist() == row.token_ids.tolist()
        assert tree.positions[path].tolist() == list(range(len(path)))


@pytest.mark.parametrize("ranks", [1, 3, 20])
@pytest.mark.parametrize("max_tokens", [1, 60, 1000])
def test_each_row_is_in_one_micro_batch_that_keeps_to_its_size(ranks, max_tokens):
    rows = forked_rows(0)
    shares = Batching(max_tokens, True, ranks).shares(rows)
    batches = [batch for share in shares for batch in share]
    assert len(shares) == ranks and len(set(map(len, shares))) == 1
    assert sorted(id(row) for batch in batches for row in batch if row.weight) == sorted(map(id, rows))
    assert all(len(batch) == 1 or len(PrefixTree.of(batch).token_ids) <= max_tokens for batch in batches)


def groups(prompt, reply):
    """Return two groups of four rows, mixed up."""
    return [row_of([group] * prompt + [number] * reply, prompt) for number in range(4) for group in (8, 9)]


def first_tokens(shares):
    return [[[row.token_ids[0] for row in batch] for batch in share] for share in shares]


def test_a_group_stays_on_one_rank():
    assert first_tokens(Batching(1000, True, 2).shares(groups(20, 5))) == [[[8] * 4], [[9] * 4]]


def test_a_prompt_longer_than_a_micro_batch_is_shared_within_a_limit():
    def sizes(reply, limit):
        return list(map(len, Batching(50, True, 1, limit).shares(groups(100, reply))[0]))

    assert sizes(5, 1000) == [4, 4]
    assert sizes(20, 1000) == sizes(5, 110) == [2] * 4


@pytest.mark.real
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_equal_those_of_plain_rows(family, lora, monkeypatch):
    model = random_model(family)
    assert attention.can_share_prefixes(model)
    for name, weight in model.named_parameters():
        if "q_norm" in name:
            # Gemma 4 does not scale its scores. At full size, even plain rows round differently by 2e-5.
            weight.data /= 16
    if lora:
        pattern = r"(?!.*vis).*self_attn\.[qkvo]_proj"
        get_peft_model(model, LoraConfig(target_modules=pattern, init_lora_weights=False))
    for seed in range(3):
        if seed == 1:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if seed == 2:
            monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 200)
        batch = MicroBatch.of(forked_rows(seed), CPU, share_prefixes=True)
        assert batch.computed_tokens < batch.ids.numel() / 2
        plain = torch.cat([own_logprobs(model, row) for row in batch.rows])
        expected = gradient(model, plain, batch)
        with attention.attending_over(batch.tree, model):
            shared = logprobs(model, batch, 1)
            assert relative_error(gradient(model, shared, batch), expected) < 1e-5
        assert relative_error(shared, plain) < 1e-5


@pytest.mark.real
def test_no_row_keeps_its_own_copy_of_a_long_prompts_keys():
    model, kept = random_model("llama"), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def kept_bytes(count):
        rows = [row_of([1] * 400 + [number], 400) for number in range(count)]
        kept.clear()
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            logprobs(model, MicroBatch.of(rows, CPU, share_prefixes=True), 1)
        return sum(kept.values())

    assert kept_bytes(20) < 1.1 * kept_bytes(2)


@pytest.mark.real
@pytest.mark.parametrize("lora_rank", [4, 0])
async def test_one_rank_or_two_take_the_steps_of_plain_rows(tmp_path, monkeypatch, lora_rank):
    settings = {"lora_rank": lora_rank, "kl": 0.1, "gradient_checkpointing": True, "micro_batch_tokens": 70}
    config = config_of(saved_model(tmp_path), **settings)
    minibatches = [forked_rows(0), forked_rows(1)]
    with monkeypatch.context() as patch:
        patch.setattr(attention, "MODEL_TYPES", ())
        plain = Policy(config)
    expected = plain.step(minibatches)
    assert expected.kl > 0 and pass_metrics([expected])["token_ratio"] < 1.2
    for gpus in (1, 2):
        async with aclosing(Ranks(config.update(gpus=gpus))) as ranks:
            await ranks.start()
            results = await ranks.call(Policy.step, minibatches)
            assert relative_error((await ranks.call(moments))[0], moments(plain)) < 1e-4
        assert results[0].gradient_norms == pytest.approx(expected.gradient_norms, rel=1e-4)
        assert sum(result.kl for result in results) == pytest.approx(expected.kl, rel=1e-2)
        assert pass_metrics(results)["token_ratio"] > 1.3


@pytest.mark.real
@pytest.mark.parametrize("lora_rank", [4, 0])
@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_rounding_to_16_bits_passes_the_check(tmp_path, monkeypatch, family, lora_rank):
    monkeypatch.setattr(loading, "compute_dtype", lambda: torch.bfloat16)
    model = saved_model(tmp_path, family, **SETTINGS[family])
    policy = Policy(config_of(model, lora_rank=lora_rank, gradient_checkpointing=True))
    assert pass_metrics([policy.step([groups(20, 5)])]) == {"token_ratio": 200 / 80, "skipped_updates": 0}


@pytest.mark.real
def test_recurrent_layers_get_plain_rows_and_the_check_would_catch_them(tmp_path, monkeypatch, caplog):
    config = config_of(saved_model(tmp_path, "qwen3_5_text", **RECURRENT))
    plain = Policy(config)
    assert pass_metrics([plain.step([groups(20, 5)])])["token_ratio"] == 1
    assert "Sharing prefixes" not in caplog.text

    monkeypatch.setattr(attention, "MODEL_TYPES", ("qwen3_5_text",))
    assert not attention.can_share_prefixes(plain._model)
    monkeypatch.setattr(attention, "RECURRENT_LAYERS", ())
    checked = Policy(config)
    assert pass_metrics([checked.step([groups(20, 5)])])["token_ratio"] == 1
    assert "Sharing prefixes changes this model's logprobs" in caplog.text
    assert np.allclose(moments(checked), moments(plain))
