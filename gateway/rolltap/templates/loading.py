"""This module loads a model's tokenizer, chat template and context window. It reads no weights."""

import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from rolltap.errors import SetupError
from rolltap.templates import formats
from rolltap.templates.jinja import Jinja
from rolltap.templates.output_format import shipped_reader
from rolltap.templates.template import Template
from rolltap.templates.tokenizer_cache import ChatSettings, ModelTokenizer, cached
from rolltap.templates.vocabulary import Vocabulary
from rolltap.utils.adapters import base_model, holder_of
from rolltap.utils.text import read_text

# This keeps transformers from warning that torch is missing, since the gateway does not need it.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

# Under this key, `tokenizer_config.json` has the template's variables that a model was trained with.
TEMPLATE_DEFAULTS_KEY = "default_chat_template_kwargs"


def load_template(
    model: str, chat_template: str | Path | None = None, tool_format: str | None = None
) -> Template:
    forced = formats.tool_format(tool_format) if tool_format else None
    vocabulary, chat = load_tokenizer(model)
    jinja = Jinja(_source(model, chat.template, chat_template), chat.special_tokens)
    shipped = shipped_reader(chat.response_template)
    return Template(jinja, vocabulary, chat.eos_ids, forced, shipped, chat.template_defaults)


def transformers_tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(
            holder_of(model, "tokenizer_config.json"), trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"Cannot load a tokenizer for the model {model!r}. "
            f"Give a Hugging Face model name, or a folder with its files. ({reason})"
        ) from None


def load_tokenizer(model: str) -> ModelTokenizer:
    return cached(model, _from_transformers)


def _from_transformers(model: str) -> ModelTokenizer:
    tokenizer = transformers_tokenizer(model)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SetupError(f"The model {model!r} has no tokenizer.json, which Rolltap needs.")
    special_tokens = {
        name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)
    }
    vocabulary = Vocabulary(tokenizer.backend_tokenizer)
    response_template = getattr(tokenizer, "response_template", None)
    # Older releases of transformers cannot run a response template.
    if response_template and not find_spec("transformers.utils.chat_parsing"):
        response_template = None
    template = tokenizer.chat_template or _processors_template(model)
    defaults = tokenizer.init_kwargs.get(TEMPLATE_DEFAULTS_KEY, {})
    if not isinstance(defaults, dict):
        raise SetupError(f"Make {TEMPLATE_DEFAULTS_KEY} an object in the tokenizer_config.json of {model!r}.")
    chat = ChatSettings(template, special_tokens, _eos_ids(model, tokenizer), response_template, defaults)
    return ModelTokenizer(vocabulary, chat)


def _processors_template(model: str) -> str | None:
    """Read `chat_template.json`, in which some vision models keep a template that the tokenizer lacks."""
    from transformers.utils import cached_file

    try:
        path = cached_file(base_model(model), "chat_template.json")
        return str(msgspec.json.decode(Path(path or "").read_bytes())["chat_template"])
    except (OSError, msgspec.DecodeError, LookupError, TypeError):
        return None


def _source(model: str, shipped: str | dict[str, str] | None, override: str | Path | None) -> str:
    """Return the Jinja source of the chat template: the user's file, or else the model's own."""
    if override is not None:
        return read_text(Path(override))
    if isinstance(shipped, dict) and "default" in shipped:
        # transformers chooses between these two in the same way, and Jinja drops a template's last newline.
        plain = shipped["default"].removesuffix("\n")
        with_tools = shipped.get("tool_use", plain).removesuffix("\n")
        return "{% if tools +%}" + with_tools + "{%+ else +%}" + plain + "{%+ endif %}"
    if isinstance(shipped, dict):
        raise SetupError(
            f"The model {model!r} has several chat templates ({', '.join(shipped)}). "
            "Choose one with --chat-template FILE."
        )
    if not shipped:
        raise SetupError(f"The model {model!r} has no chat template. Pass one with --chat-template FILE.")
    return shipped


def _eos_ids(model: str, tokenizer: Any) -> frozenset[int]:
    from transformers import GenerationConfig

    try:
        configured = GenerationConfig.from_pretrained(holder_of(model, "generation_config.json")).eos_token_id
    except OSError:
        configured = None
    ids = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return frozenset(token_id for token_id in ids if token_id is not None)


def check_tokenizer(table: pa.Table, model: str) -> None:
    """Refuse rows that were written with another tokenizer than this model's."""
    metadata = table.schema.metadata or {}
    if table.num_rows and metadata.get(b"tokenizer_digest", b"").decode() != tokenizer_digest(model):
        source = metadata.get(b"model", b"several models").decode()
        raise SetupError(
            f"These rows were written with the tokenizer of {source}, which is not that of {model}. "
            "Train on rows from this model."
        )


@cache
def tokenizer_digest(model: str) -> str:
    return load_tokenizer(model).vocabulary.digest


def model_window(model: str) -> int | None:
    """Return the context window in the model's configuration, or None if that cannot be read here."""
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(base_model(model), trust_remote_code=False).get_text_config()
    except (OSError, ValueError):
        return None
    return getattr(config, "max_position_embeddings", None)
