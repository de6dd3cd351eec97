"""The engines that are servers, by their `--engine-type`."""

from collections.abc import Sequence

from rolltap.engines.base import Engine
from rolltap.engines.pool import EnginePool
from rolltap.engines.sglang import SGLang
from rolltap.engines.vllm import VLLM
from rolltap.errors import SetupError
from rolltap.settings import Settings


def remote_engine(settings: Settings, url: str) -> Engine:
    kind = VLLM if settings.engine_type == "vllm" else SGLang
    return kind(url, settings.engine_key, settings.engine_model)


def remote_engines(settings: Settings, urls: str | Sequence[str]) -> Engine:
    engines = [remote_engine(settings, url) for url in ([urls] if isinstance(urls, str) else urls)]
    if not engines:
        raise SetupError("The list of engines is empty. Give a URL, or None for the embedded engine.")
    return engines[0] if len(engines) == 1 else EnginePool(engines)
