"""This module tells whether two names or paths are the same model, from the files on this machine."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from rolltap.utils.adapters import is_adapter
from rolltap.utils.json import Json

Likeness = Literal["same", "other weights", "other model", "unknown"]

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SNAPSHOT = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+/?$")
# Neither training nor saving a model again changes these sizes.
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# These settings scale an adapter's weights.
_ADAPTER_SCALES = ("lora_alpha", "alpha_pattern", "use_rslora")
_COMPARED_BYTES = 256 << 20
_LEAST_TENSOR_BYTES = 4096
_MOST_HEADER_BYTES = 100_000_000
_UNREADABLE = (OSError, ValueError, msgspec.DecodeError)


class _Header(msgspec.Struct):
    dtype: str = ""
    shape: list[int] = []
    data_offsets: tuple[int, int] = (0, 0)


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


class _Tensor(NamedTuple):
    layout: tuple[str, list[int]]
    path: Path
    start: int
    size: int


def compare(named: str, served: str) -> Likeness:
    """Compare two models, or two adapters: by their files where both can be read, and else by name."""
    if named == served:
        return "same"
    named_folder, served_folder = _folder_of(named), _folder_of(served)
    if named_folder and served_folder:
        if named_folder == served_folder:
            return "same"
        named_sizes, served_sizes = _sizes(named_folder), _sizes(served_folder)
        if any(size != served_sizes.get(key, size) for key, size in named_sizes.items()):
            return "other model"
        # A trainer may delete a folder while it is read.
        with suppress(*_UNREADABLE):
            same_tensors = _same_tensors(named_folder, served_folder)
            same_scales = _scales(named_folder) == _scales(served_folder)
            return "same" if same_tensors and same_scales else "other weights"
    return "same" if _is_copy_of(served, named) or _is_copy_of(named, served) else "unknown"


def is_same(model: str, other: str) -> bool:
    """Say whether two names are known to stand for one model, or for one adapter."""
    return is_adapter(model) == is_adapter(other) and compare(model, other) == "same"


def is_hub_name(model: str) -> bool:
    return bool(_HUB_NAME.fullmatch(model)) and not os.path.exists(model)  # noqa: PTH110


def model_type(model: str) -> str | None:
    """Return the `model_type` in a model's config, or None if that cannot be read on this machine."""
    folder = _folder_of(model)
    return _read_json(folder / "config.json").get("model_type") if folder else None


def adapter_digest(folder: str) -> str:
    """Return a digest of an adapter's config and weights."""
    digest = hashlib.sha256()
    for path in sorted(Path(folder).glob("adapter_*")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _folder_of(model: str) -> Path | None:
    """Find a model's files on this machine, without downloading any."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError):
        if Path(model).is_dir():
            return Path(model).resolve()
        if isinstance(config := try_to_load_from_cache(model, "config.json"), str):
            return Path(config).parent.resolve()
    return None


def _is_copy_of(path: str, model: str) -> bool:
    """Return whether a path is named after a hub model, as a download or a mount of it would be."""
    repository = _repository(model)
    if repository is None:
        return False
    if other := _repository(path):
        return other == repository
    return Path(path).name.lower() in (repository.partition("/")[2], repository.replace("/", "--"))


def _repository(model: str) -> str | None:
    """Return the hub repository that a model name or a snapshot's path refers to, in lower case."""
    if snapshot := _SNAPSHOT.search(model):
        return f"{snapshot[1]}/{snapshot[2]}".lower()
    return model.lower() if is_hub_name(model) else None


def _read_json(path: Path) -> Json:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Json)
    except _UNREADABLE:
        return {}


def _sizes(folder: Path) -> Json:
    config = _read_json(folder / "config.json")
    config = config.get("text_config") or config
    return {key: config[key] for key in _SIZES if config.get(key)}


def _scales(folder: Path) -> list[object]:
    config = _read_json(folder / "adapter_config.json")
    return [config.get(key) or None for key in _ADAPTER_SCALES]


def _same_tensors(first_folder: Path, second_folder: Path) -> bool:
    """Compare every tensor: a small one whole, and a large one at its start, middle and end."""
    first, second = _tensors(first_folder), _tensors(second_folder)
    if first.keys() != second.keys():
        return False
    bytes_per_tensor = max(_COMPARED_BYTES // len(first), _LEAST_TENSOR_BYTES)
    return all(
        tensor.layout == second[name].layout
        and _read_excerpts(tensor, bytes_per_tensor) == _read_excerpts(second[name], bytes_per_tensor)
        for name, tensor in first.items()
    )


def _tensors(folder: Path) -> dict[str, _Tensor]:
    """Read where each tensor is from the safetensors headers. Raise OSError if a file is missing."""
    paths = set(folder.glob("*.safetensors"))
    if (index := folder / "model.safetensors.index.json").exists():
        shards = msgspec.json.decode(index.read_bytes(), type=_ShardIndex).weight_map.values()
        paths = {folder / shard for shard in shards}
    tensors = {}
    for path in sorted(paths):
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            headers = msgspec.json.decode(file.read(min(length, _MOST_HEADER_BYTES)), type=dict[str, Json])
        headers.pop("__metadata__", None)
        for name, header in msgspec.convert(headers, dict[str, _Header]).items():
            start, end = header.data_offsets
            tensors[name] = _Tensor((header.dtype, header.shape), path, 8 + length + start, end - start)
    if not tensors:
        raise FileNotFoundError(f"{folder} has no safetensors file.")
    return tensors


def _read_excerpts(tensor: _Tensor, limit: int) -> list[bytes]:
    """Read a tensor's bytes. If there are more than `limit`, read only its start, middle and end."""
    length = tensor.size if tensor.size <= limit else limit // 3
    offsets = sorted({0, (tensor.size - length) // 2, tensor.size - length})
    with tensor.path.open("rb") as file:
        return [os.pread(file.fileno(), length, tensor.start + offset) for offset in offsets]
