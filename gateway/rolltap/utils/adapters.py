"""A LoRA adapter's folder, which names its base model and holds only some of a model's files."""

from pathlib import Path

import msgspec

from rolltap.errors import SetupError


class _AdapterConfig(msgspec.Struct):
    base_model_name_or_path: str


def is_adapter(model: str) -> bool:
    return Path(model, "adapter_config.json").is_file()


def base_model(model: str) -> str:
    """The model that an adapter was trained on. Any other model is its own."""
    if not is_adapter(model):
        return model
    path = Path(model, "adapter_config.json")
    try:
        return msgspec.json.decode(path.read_bytes(), type=_AdapterConfig).base_model_name_or_path
    except (OSError, msgspec.DecodeError) as error:
        raise SetupError(f"Cannot read the adapter's base model from {path}: {error}.") from None


def holder_of(model: str, file: str) -> str:
    """The model if it has this file, and else its base."""
    return model if Path(model, file).is_file() else base_model(model)
