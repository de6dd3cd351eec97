"""The tokenizers, templates and models that tests use."""

from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from transformers import AutoTokenizer

from rolltap.templates import loading

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"  # tokenizer files only
GRANITE = "ibm-granite/granite-4.0-350m"

TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))

load_template = cache(loading.load_template)


def trl_template(name):
    return TEMPLATES / f"{name}.jinja"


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


def forward_gap(model, row, temperature=1.0):
    """The largest gap between a row's trained logprobs and those of one forward pass over its tokens."""
    import torch

    ids = torch.tensor(row["token_ids"])
    with torch.inference_mode():
        logits = model(ids[None]).logits[0, :-1].float()
    expected = torch.log_softmax(logits / temperature, -1).gather(1, ids[1:, None])[:, 0]
    trained = torch.tensor(row["loss_mask"][1:]).bool()
    assert trained.any()
    return float((expected - torch.tensor(row["logprobs"][1:]))[trained].abs().max())


@cache
def causal_lm(name):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
