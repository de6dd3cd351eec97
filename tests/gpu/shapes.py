"""Random models for these tests: of published shapes on a GPU, and tiny on a CPU."""

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config, Qwen3MoeConfig

from bench.versus_trl import WORDS
from rolltap.engines.embedded import models
from tests.support.qwen3 import qwen3

ON_GPU = torch.cuda.is_available()

_CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _published():
    # These are 8 of the 48 layers of Qwen3-30B-A3B, whose whole weights would take minutes to write.
    mixture = Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=2048,
        num_hidden_layers=8,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        max_position_embeddings=40960,
    )
    return {"small": qwen3("0.6B"), "large": qwen3("8B"), "mixture": mixture}


def _tiny():
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    # This spreads the logits about as widely as the default does at a real width.
    sizes |= {"initializer_range": 0.1}
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return {
        "small": Qwen3Config(**sizes, tie_word_embeddings=True),
        "large": Qwen3Config(**sizes),
        "mixture": Qwen3MoeConfig(**sizes, **experts, norm_topk_prob=True),
    }


def save_model(name, folder):
    """Save a seeded model in bfloat16, with a tokenizer that has a token for each of its IDs."""
    config = (_published() if ON_GPU else _tiny())[name]
    tokenizer = _tokenizer(config.vocab_size)
    config.eos_token_id = tokenizer.eos_token_id
    torch.manual_seed(0)
    # A CPU would take minutes to draw billions of weights.
    with models.device():
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _tokenizer(size):
    """Return a byte-level tokenizer in which each of the benchmark's words is one token."""
    tokens = [*_CONTROL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"Ġ{word}" for word in WORDS)]
    tokens += [f"Ġw{number}" for number in range(size - len(tokens))]
    tokenizer = Tokenizer(BPE({token: index for index, token in enumerate(tokens)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_CONTROL_TOKENS)
    pad, _, end = _CONTROL_TOKENS
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=pad, eos_token=end, chat_template=_CHAT_TEMPLATE
    )
