"""This module keeps what transformers made of a model's tokenizer files, since importing it takes seconds.

The chat template is probed again at every start, so no flag has a part in the key.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import msgspec
from tokenizers import Tokenizer
from xxhash import xxh3_128

from rolltap.templates.vocabulary import Vocabulary
from rolltap.utils.adapters import base_model
from rolltap.utils.cache import DiskCache
from rolltap.utils.json import Json

_CACHE = DiskCache("tokenizers", size=16)
# Which tokenizer transformers builds also depends on whether the last four are installed.
_LIBRARIES = ("transformers", "tokenizers", "sentencepiece", "protobuf", "tiktoken", "mistral-common")
_OWN_CODE = (
    "templates/loading.py",
    "templates/tokenizer_cache.py",
    "templates/vocabulary.py",
    "utils/adapters.py",
)
_HUB_FILES = (
    "config.json generation_config.json tokenizer.json tokenizer.model vocab.json merges.txt "
    "added_tokens.json special_tokens_map.json chat_template.jinja chat_template.json"
).split()
# A larger file is not a tokenizer's, and is known by its size and time.
_MOST_HASHED_BYTES = 128 << 20


class ChatSettings(msgspec.Struct, frozen=True):
    """Holds the chat template, special tokens, end-of-turn IDs and response template in a model's files."""

    template: str | dict[str, str] | None
    special_tokens: dict[str, str]
    eos_ids: frozenset[int]
    response_template: Json | None
    # The template's variables that the model was trained with.
    template_defaults: Json


class ModelTokenizer(NamedTuple):
    vocabulary: Vocabulary
    chat: ChatSettings


class _Entry(msgspec.Struct):
    tokenizer: msgspec.Raw
    digest: str
    sample_ids: list[int]
    chat: ChatSettings


def cached(model: str, load: Callable[[str], ModelTokenizer]) -> ModelTokenizer:
    """Return `load(model)`, from the cache if nothing that decides it has changed."""
    key = _key(model)
    if key and (stored := _CACHE.get(key)):
        return _restore(stored) or load(model)
    vocabulary, chat = loaded = load(model)
    # The files may have changed while they were read.
    if key and key == _key(model):
        entry = _Entry(msgspec.Raw(vocabulary.to_json()), vocabulary.digest, vocabulary.sample_ids(), chat)
        _CACHE.put(key, msgspec.json.encode(entry))
    return loaded


def _restore(stored: bytes) -> ModelTokenizer | None:
    """Return None for a tokenizer that does not come back from JSON as it was."""
    try:
        entry = msgspec.json.decode(stored, type=_Entry)
        vocabulary = Vocabulary(Tokenizer.from_buffer(bytes(entry.tokenizer)))
    except ValueError:
        return None
    vocabulary.digest = entry.digest
    return ModelTokenizer(vocabulary, entry.chat) if vocabulary.sample_ids() == entry.sample_ids else None


def _key(model: str) -> str | None:
    """Hash all that decides a model's tokenizer. Return None if its files cannot be found or read."""
    package = Path(__file__).parents[1]
    try:
        # transformers treats some models apart by their names.
        sources = {name: _describe(name) for name in (model, base_model(model))}
        code = [_content(package / name) for name in _OWN_CODE]
    except (OSError, ValueError):
        return None
    return xxh3_128(ascii([sources, code, list(map(_version, _LIBRARIES))]).encode()).hexdigest()


def _describe(model: str) -> list[object]:
    """List a model's folder, and the content of all its files but the weights."""
    folder = Path(model) if Path(model).is_dir() else _snapshot(model)
    paths = sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
    files = [path for path in paths if path.is_file() and path.suffix != ".safetensors"]
    return [(str(path), _content(path)) for path in files]


def _snapshot(model: str) -> Path:
    """Return the folder of a hub model's latest commit, or offline that of the last one seen."""
    from huggingface_hub import errors, hf_hub_download, is_offline_mode, try_to_load_from_cache

    download = partial(hf_hub_download, model, local_files_only=is_offline_mode())
    try:
        folder = Path(download("tokenizer_config.json")).parent
        # A download that failed at an earlier start is tried again, and changes the key if it now succeeds.
        # The first sign that the hub is out of reach ends the attempts.
        with suppress(errors.LocalEntryNotFoundError):
            for name in _HUB_FILES:
                if try_to_load_from_cache(model, name, revision=folder.name) is None:
                    with suppress(errors.HfHubHTTPError):
                        download(name, revision=folder.name)
    except errors.HTTPError as error:  # type: ignore[attr-defined]
        # The hub's HTTP library, which differs between its releases, raises its own error for a bad proxy.
        raise ConnectionError(error) from error
    return folder


def _content(path: Path) -> object:
    status = path.stat()
    if status.st_size > _MOST_HASHED_BYTES:
        return status.st_size, status.st_mtime_ns
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None
