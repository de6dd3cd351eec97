"""The tokenizers, templates and models that tests use."""

from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from transformers import AutoTokenizer

from rolltap.templates import loading

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"  # tokenizer files only
GRANITE = "ibm-granite/granite-4.0-350m"

load_template = cache(loading.load_template)


def trl_template(name):
    return Path(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja"))


@cache
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


def with_added_tokens(folder, special, plain=()):
    """Save a tokenizer that has another model family's control tokens, the first being its EOS."""
    built = AutoTokenizer.from_pretrained(SMOLLM2)
    built.add_special_tokens({"eos_token": special[0], "extra_special_tokens": list(special[1:])})
    built.add_tokens(list(plain))
    built.save_pretrained(folder)
    return str(folder)


def forward_gap(model, row, temperature=1.0, logit_bias=None):
    """The largest gap between a row's trained logprobs and those of one forward pass over its tokens."""
    import torch

    ids = torch.tensor(row["token_ids"])
    with torch.inference_mode():
        logits = model(ids[None]).logits[0, :-1].float()
        for token, bias in (logit_bias or {}).items():
            logits[:, token] += bias
    expected = torch.log_softmax(logits / temperature, -1).gather(1, ids[1:, None])[:, 0]
    trained = torch.tensor(row["loss_mask"][1:]).bool()
    assert trained.any()
    return float((expected - torch.tensor(row["logprobs"][1:]))[trained].abs().max())


@cache
def causal_lm(name):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def tiny_model(folder):
    """A random two-layer Qwen3 with SmolLM2's tokenizer."""
    import torch
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": len(tokenizer(SMOLLM2)), "eos_token_id": 2, "max_position_embeddings": 512}
    config = Qwen3Config(**sizes, **heads, **tokens, initializer_range=0.3, tie_word_embeddings=True)
    Qwen3ForCausalLM(config).save_pretrained(folder)
    tokenizer(SMOLLM2).save_pretrained(folder)
    return str(folder)
