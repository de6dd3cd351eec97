"""Adapters made elsewhere give PEFT's logits wherever Rolltap uses them, or are refused."""

import json
from contextlib import nullcontext
from copy import deepcopy
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedTokenizerFast,
    Qwen3Config,
    Qwen3ForCausalLM,
)

import rolltap
from rolltap.engines.embedded import models as loading
from rolltap.engines.servable import check_servable
from rolltap.errors import SetupError
from rolltap.templates import loading as templates
from rolltap.train_config import FromExamples, Local, TrainConfig
from rolltap_trainers.local.policy import Policy
from rolltap_trainers.rows import Row
from tests.support import models
from tests.support.commands import invoke

pytestmark = [pytest.mark.real, pytest.mark.filterwarnings("ignore::UserWarning")]

TOKENS = 40
# As in Qwen, the embeddings have more rows than the tokenizer has tokens.
ROWS = 42
TOLERANCE = 1e-4
LINEAR = ["q_proj", "down_proj"]
BOTH = ["embed_tokens", "lm_head"]


def lora(*more_targets, **settings):
    targets = [*LINEAR, *more_targets]
    return peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 2, "target_modules": targets} | settings)


# Each has a config, and any further arguments of `make_adapter`.
LORAS = {
    "plain": (lora(), {}),
    "bin": (lora(), {"safe_serialization": False}),
    "dropout": (lora(lora_dropout=0.5, task_type=None), {}),
    "rslora": (lora(use_rslora=True), {}),
    "dora": (lora(use_dora=True), {}),
    "dora-on-tokens": (lora(*BOTH, use_dora=True), {}),
    "patterns": (lora(rank_pattern={"q_proj": 4}, alpha_pattern={"down_proj": 3}), {}),
    "all-biases": (lora(bias="all"), {}),
    "lora-only-biases": (lora(bias="lora_only"), {}),
    "lora-bias": (lora(target_modules=["q_proj"], lora_bias=True), {}),
    "pissa": (lora(init_lora_weights="pissa"), {}),
    "olora": (lora(init_lora_weights="olora"), {}),
    "mica": (lora(init_lora_weights="mica"), {}),
    "on-head": (lora("lm_head"), {}),
    "on-embeddings": (lora("embed_tokens"), {"changed_rows": True}),
    "on-both": (lora(*BOTH), {"changed_rows": True, "safe_serialization": False}),
    "saved-embeddings": (lora(), {"changed_rows": True, "save_embedding_layers": True}),
    "saved-norms": (lora(modules_to_save=["norm"]), {}),
    "saved-head": (lora(modules_to_save=["lm_head"]), {}),
    "saved-both": (lora(modules_to_save=BOTH), {}),
    "saved-tied": (lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True), {}),
    "trainable-tokens": (lora(trainable_token_indices=[1, 5]), {}),
    "added": (lora(), {"added": 4}),
    "added-saved-both": (lora(modules_to_save=BOTH), {"added": 4}),
    "added-saved-head": (lora(modules_to_save=["lm_head"]), {"added": 4}),
    "added-trainable": (lora(trainable_token_indices=[42, 43]), {"added": 4}),
    "shrunk": (lora(), {"added": 1}),
}
ALSO_UNTIED = ["on-head", "on-embeddings", "added", "added-saved-head", "added-trainable"]
OTHER_TYPES = {
    "adalora": peft.AdaLoraConfig(target_modules=LINEAR, init_r=2, target_r=1, total_step=10),
    "ia3": peft.IA3Config(target_modules=LINEAR, feedforward_modules=["down_proj"]),
    "loha": peft.LoHaConfig(target_modules=LINEAR, r=2),
    "lokr": peft.LoKrConfig(target_modules=LINEAR, r=2),
    "oft": peft.OFTConfig(target_modules=LINEAR, oft_block_size=4),
    "vera": peft.VeraConfig(target_modules=LINEAR, r=2),
    "norms": peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "tokens": peft.TrainableTokensConfig(target_modules=["embed_tokens"], token_indices=[1, 5]),
    "tied-lora": lora("embed_tokens", ensure_weight_tying=True),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folders = {}
    for name in ("tied", "untied"):
        folders[name] = folder = tmp_path_factory.mktemp(name)
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "attention_bias": True}
        config = Qwen3Config(
            **sizes, **heads, vocab_size=ROWS, initializer_range=0.3, tie_word_embeddings=name == "tied"
        )
        Qwen3ForCausalLM(config).save_pretrained(folder)
        words = WordLevel({f"w{number}": number for number in range(TOKENS)}, "w0")
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
    return folders


@torch.no_grad()
def make_adapter(base, config, folder, added=0, changed_rows=False, **saving):
    """Save an adapter with PEFT alone, with its trainable weights moved as if by training."""
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_pretrained(base)
    if added:
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens([f"<new{number}>" for number in range(added)])
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    if changed_rows:
        model.get_input_embeddings().weight[:8] += 0.5
    adapted = peft.get_peft_model(model, deepcopy(config))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, **saving)
    return str(folder)


def with_peft(base, folder, size=ROWS):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(size, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, folder)


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.arange(model.config.vocab_size)[None]).logits.float()


def gap(model, expected):
    return (logits(model) - expected).abs().max().item()


def policy_of(folder, **settings):
    # SFT samples only if it has tasks to validate on.
    config = TrainConfig(backend=Local(), source=FromExamples(path="chats"), loss="sft", val_tasks="tasks")
    return Policy(config.update(model=str(folder), learning_rate=0.01, **settings))


def learn(policy):
    ids = np.arange(TOKENS, dtype=np.int32)
    mask = (ids > 0).astype(np.uint8)
    row = Row("s", ids, mask, np.zeros(TOKENS, np.float32), weight=1)
    policy.step([[row]])
    return published(policy)


def published(policy):
    """Return the model that samples, with the trainer's weights in it."""
    policy.sampling_model.load_state_dict(policy.weights(), strict=False)
    return policy.sampling_model


def edit_config(folder, **settings):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def check_sampling_and_merging(folder, expected, tmp_path):
    assert gap(loading.load_model(folder), expected) < TOLERANCE
    loading.save_merged(folder, tmp_path / "merged", float32=False)
    policy_of(folder, lora_rank=0).export(tmp_path / "full")
    for name in ("merged", "full"):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert gap(model, expected) < TOLERANCE
        # Servers go by the config alone.
        assert model.config.tie_word_embeddings == model.lm_head.weight.equal(model.model.embed_tokens.weight)


@pytest.mark.parametrize(
    ("kind", "base"), [(kind, "tied") for kind in LORAS] + [(kind, "untied") for kind in ALSO_UNTIED]
)
def test_a_lora_is_sampled_merged_trained_and_resumed_as_peft_has_it(bases, tmp_path, kind, base):
    config, options = LORAS[kind]
    folder = make_adapter(bases[base], config, tmp_path / "adapter", **options)
    size = TOKENS + options["added"] if "added" in options else ROWS
    expected = logits(with_peft(bases[base], folder, size))
    check_sampling_and_merging(folder, expected, tmp_path)

    policy = policy_of(folder)
    policy.export_with_tokenizer(tmp_path / "out")
    assert gap(policy.sampling_model, expected) < TOLERANCE
    assert gap(with_peft(bases[base], tmp_path / "out", size), expected) < TOLERANCE

    trained = logits(learn(policy))
    assert (trained - expected).abs().max() > 100 * TOLERANCE
    policy.save(tmp_path / "checkpoint")
    assert gap(with_peft(bases[base], tmp_path / "checkpoint", size), trained) < TOLERANCE
    assert gap(loading.load_model(str(tmp_path / "checkpoint")), trained) < TOLERANCE
    resumed = policy_of(folder)
    resumed.restore(tmp_path / "checkpoint")
    assert gap(learn(resumed), logits(learn(policy))) < TOLERANCE


@pytest.mark.parametrize("kind", OTHER_TYPES)
def test_other_types_are_sampled_and_merged_but_not_trained_further(bases, tmp_path, kind):
    folder = make_adapter(bases["tied"], OTHER_TYPES[kind], tmp_path / "adapter")
    expected = logits(with_peft(bases["tied"], folder))
    assert gap(AutoModelForCausalLM.from_pretrained(bases["tied"]), expected) > 100 * TOLERANCE
    check_sampling_and_merging(folder, expected, tmp_path)
    with pytest.raises(SetupError, match=r"--lora-rank 0.*merge-adapter"):
        policy_of(folder)


@pytest.mark.parametrize(
    "kind", ["added-saved-both", "added-trainable", "all-biases", "saved-norms", "added"]
)
def test_16_bit_passes_round_neither_the_adapter_nor_its_updates(bases, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(loading, "compute_dtype", lambda: torch.bfloat16)
    config, options = LORAS[kind]
    folder = make_adapter(bases["untied"], config, tmp_path / "adapter", **options)
    size = TOKENS + options["added"] if "added" in options else ROWS
    policy = policy_of(folder, kl=0.1)
    policy.export(tmp_path / "out")
    expected = logits(with_peft(bases["untied"], folder, size))
    assert gap(with_peft(bases["untied"], tmp_path / "out", size), expected) < TOLERANCE
    assert logits(learn(policy)).isfinite().all()
    assert {weight.dtype for weight in policy.weights().values()} == {torch.float32}


def test_new_tokens_need_rows_in_both_the_embeddings_and_the_head(bases, tmp_path):
    unsaved = {"added": 4, "save_embedding_layers": False}
    only_tokens = lora(trainable_token_indices=[42, 43])
    folder = make_adapter(bases["tied"], only_tokens, tmp_path / "filled", **unsaved)
    check_sampling_and_merging(folder, logits(with_peft(bases["tied"], folder, 44)), tmp_path)
    assert logits(learn(policy_of(folder))).isfinite().all()
    for index, config in enumerate((lora(), only_tokens, lora(modules_to_save=["lm_head"]))):
        folder = make_adapter(bases["untied"], config, tmp_path / str(index), **unsaved)
        with pytest.raises(SetupError, match=r"adds 2 .* save_embedding_layers=True"):
            loading.load_model(folder)


def test_the_templates_variables_stay_with_the_model_until_others_are_given(bases, tmp_path, monkeypatch):
    def saved_in(name):
        return templates._from_transformers(str(tmp_path / name)).chat.template_defaults

    # The gateway would refuse this tokenizer of whole words.
    monkeypatch.setattr(templates, "Vocabulary", lambda tokenizer: None)
    off = {"enable_thinking": False}
    policy = policy_of(bases["tied"], lora_rank=2, chat_template_kwargs=off)
    policy.export_with_tokenizer(tmp_path / "out")
    policy.save(tmp_path / "checkpoint")
    loading.save_merged(str(tmp_path / "out"), tmp_path / "merged")
    policy_of(tmp_path / "out").export_with_tokenizer(tmp_path / "further")
    for name in ("out", "checkpoint", "merged", "further"):
        assert saved_in(name) == off
    policy_of(tmp_path / "out", chat_template_kwargs={}).export_with_tokenizer(tmp_path / "without")
    assert saved_in("without") == {}


@pytest.mark.parametrize(
    ("alpha", "flags", "dtype", "is_kept"),
    [
        (0.01, [], torch.float32, True),
        (0.01, ["--no-float32"], torch.bfloat16, False),
        (32, [], torch.bfloat16, True),
        (32, ["--float32"], torch.float32, True),
    ],
)
def test_merging_into_16_bits_keeps_a_small_change(bases, tmp_path, alpha, flags, dtype, is_kept):
    def weight_in(model):
        return model.get_submodule("model.layers.0.self_attn.q_proj").weight.detach().float()

    base = AutoModelForCausalLM.from_pretrained(bases["tied"], dtype=torch.bfloat16)
    base.save_pretrained(tmp_path / "base")
    folder = make_adapter(tmp_path / "base", lora(), tmp_path / "adapter")
    AutoTokenizer.from_pretrained(bases["tied"]).save_pretrained(folder)
    edit_config(folder, lora_alpha=alpha)
    before = weight_in(base).clone()
    expected = weight_in(peft.PeftModel.from_pretrained(base.float(), folder).merge_and_unload())

    invoke("merge-adapter", folder, tmp_path / "merged", *flags)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype="auto")
    assert merged.dtype == dtype
    assert ((weight_in(merged) - expected).norm() < 0.1 * (expected - before).norm()) == is_kept


def test_an_adapters_stop_tokens_are_kept(bases, tmp_path):
    folder = make_adapter(bases["tied"], lora(), tmp_path / "adapter", added=4)
    GenerationConfig(eos_token_id=[43]).save_pretrained(folder)
    policy_of(folder).export_with_tokenizer(tmp_path / "out")
    loading.save_merged(str(tmp_path / "out"), tmp_path / "merged", float32=False)
    assert GenerationConfig.from_pretrained(tmp_path / "merged").eos_token_id == [43]
    assert len(AutoTokenizer.from_pretrained(tmp_path / "merged")) == 44


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "its type is PROMPT_TUNING"),
        ({"task_type": "SEQ_CLS"}, "trained for SEQ_CLS"),
        ({"alora_invocation_tokens": [1]}, "sets alora_invocation_tokens"),
        ({"layer_replication": [[0, 1], [0, 1]]}, "sets layer_replication"),
        ({"init_lora_weights": "pissa_niter_4"}, "save it as a plain LoRA"),
        ({"init_lora_weights": "corda"}, "save it as a plain LoRA"),
        ({"init_lora_weights": "loftq"}, "save it as a plain LoRA"),
        ({"target_modules": ["q_proj"]}, "no layer for .*down_proj"),
        ({"target_modules": [*LINEAR, "v_proj"]}, "no weights for .*v_proj"),
        ({"target_modules": ["c_attn"]}, "Cannot load the adapter"),
        ({"modules_to_save": ["lm_head"]}, "Cannot load the adapter"),
        ({"r": 3}, "size mismatch"),
        ({"base_model_name_or_path": None}, "Correct that file"),
    ],
)
def test_an_adapter_that_would_be_another_model_is_refused(bases, tmp_path, settings, reason):
    folder = make_adapter(bases["tied"], lora(), tmp_path / "adapter")
    edit_config(folder, **settings)
    for use in (
        loading.load_model,
        policy_of,
        lambda folder: invoke("merge-adapter", folder, tmp_path / "m"),
    ):
        with pytest.raises(SetupError, match=reason):
            use(folder)


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_model.bin", "misnamed"])
def test_unreadable_weights_are_refused(bases, tmp_path, name):
    folder = make_adapter(bases["tied"], lora(), tmp_path)
    (tmp_path / "adapter_model.safetensors").unlink()
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1")
    for use in (loading.load_model, lambda folder: check_servable(folder, "sglang")):
        with pytest.raises(SetupError, match=r"Cannot (load|read)|has no adapter_model"):
            use(folder)


@pytest.mark.parametrize("config", [lora(lora_bias=True), lora("lm_head", trainable_token_indices=[1])])
def test_what_peft_cannot_merge_is_only_used_unmerged(bases, tmp_path, config):
    folder = make_adapter(bases["tied"], config, tmp_path / "adapter")
    assert gap(loading.load_model(folder), logits(with_peft(bases["tied"], folder))) < TOLERANCE
    with pytest.raises(SetupError, match="Use it unmerged"):
        invoke("merge-adapter", folder, tmp_path / "merged")


@pytest.mark.parametrize("kind", LORAS)
def test_servers_get_only_what_they_apply_as_peft_does(bases, tmp_path, kind):
    config, options = LORAS[kind]
    folder = make_adapter(bases["tied"], config, tmp_path, **options)
    plain = {"plain", "bin", "dropout", "mica"}
    inner = {
        "dora",
        "patterns",
        "all-biases",
        "lora-only-biases",
        "lora-bias",
        "pissa",
        "olora",
        "saved-norms",
    }
    for engine_type, merged, served in (
        ("sglang", False, plain),
        ("vllm", False, plain | {"rslora"}),
        ("sglang", True, plain | inner | {"rslora"}),
    ):
        check_servable(str(bases["tied"]), engine_type, merged=merged)
        if kind in served:
            check_servable(folder, engine_type, merged=merged)
        else:
            with pytest.raises(SetupError, match="merge-adapter"):
                check_servable(folder, engine_type, merged=merged)


def test_servers_do_not_get_a_lora_of_vision_layers(bases, tmp_path):
    folder = make_adapter(bases["tied"], lora(), tmp_path)
    weights = {"base_model.model.model.visual.blocks.0.attn.qkv.lora_A.weight": torch.ones(2, 2)}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    with pytest.raises(SetupError, match="visual"):
        check_servable(folder, "vllm")


@pytest.mark.parametrize(
    ("modules", "reason", "vllm_takes_it"),
    [
        (["mlp.experts", "mlp.experts.base_layer"], "fused experts", False),
        (["mlp.gate"], "the router", False),
        (["linear_attn.in_proj_qkv", "mlp.down_proj"], "no LoRA of in_proj_qkv\\.", True),
        (["self_attn.v_proj"], "v_proj only beside one of q_proj", True),
        (["mlp.up_proj", "mlp.down_proj"], "up_proj only beside one of gate_proj", True),
    ],
)
def test_servers_do_not_get_weights_that_they_would_skip(bases, tmp_path, modules, reason, vllm_takes_it):
    folder = make_adapter(bases["tied"], lora(), tmp_path)
    weights = {f"base_model.model.model.layers.0.{name}.lora_A.weight": torch.ones(2, 2) for name in modules}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    check_servable(folder, "sglang", merged=True)
    for engine_type in ("sglang", "vllm"):
        is_taken = engine_type == "vllm" and vllm_takes_it
        with nullcontext() if is_taken else pytest.raises(SetupError, match=f"{reason}.*merge-adapter"):
            check_servable(folder, engine_type)


def test_the_commands_keep_added_tokens_and_a_changed_head(command, tmp_path, tiny_model):
    folder = make_adapter(tiny_model, lora(*BOTH), tmp_path / "adapter", added=1, changed_rows=True)
    invoke(*command, "--model", folder, "--steps", 1, "--val-size", 0, "--output", tmp_path / "out")
    invoke("merge-adapter", tmp_path / "out", tmp_path / "merged")
    row = rolltap.read(tmp_path, step=0).to_pylist()[0]
    assert models.forward_gap(peft.AutoPeftModelForCausalLM.from_pretrained(folder), row) < 1e-3
    trained = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    ids = torch.tensor([[*row["token_ids"], merged.config.vocab_size - 1]])
    assert (trained(ids).logits - merged(ids).logits).abs().max() < 1e-3
    before, after = (load_file(f"{path}/adapter_model.safetensors") for path in (folder, tmp_path / "out"))
    assert before.keys() == after.keys()
    assert all(before[name].equal(after[name]) == ("lora_" not in name) for name in before)
