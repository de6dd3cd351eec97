"""The engines that are servers, by their `--engine-type`."""

from rolltap.engines.base import Engine
from rolltap.engines.sglang import SGLang
from rolltap.engines.vllm import VLLM
from rolltap.settings import EngineType


def remote_engine(engine_type: EngineType, url: str) -> Engine:
    return VLLM(url) if engine_type == "vllm" else SGLang(url)
