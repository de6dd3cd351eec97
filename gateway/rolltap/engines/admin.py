"""This module calls the routes by which one SGLang or vLLM server is given adapters and weights."""

from collections.abc import Callable
from pathlib import Path

from rolltap.config import GatewayConfig
from rolltap.engines.http import EngineClient
from rolltap.errors import EngineError, EngineUnavailable, SetupError
from rolltap.utils.json import Json


class EngineAdmin:
    """This client changes what one server holds. `advice` returns what to tell the user if it refuses."""

    def __init__(self, config: GatewayConfig, url: str, advice: Callable[[], str]) -> None:
        is_vllm = config.engine_type == "vllm"
        kind = "vLLM" if is_vllm else "SGLang"
        self.client = EngineClient(kind, url, config.engine_key)
        self._admin = EngineClient(kind, url, config.engine_admin_key or config.engine_key)
        self._prefix = "/v1" if is_vllm else ""
        self._advice = advice

    async def adapters(self) -> list[str]:
        return list((await self.client.models()).adapters)

    async def load_adapter(self, name: str, folder: Path) -> None:
        try:
            await self.post(
                f"{self._prefix}/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}
            )
        except SetupError:
            # Another worker of this gateway may have loaded it first.
            if name not in await self.adapters():
                raise

    async def unload_adapter(self, name: str) -> None:
        # A server that has restarted no longer has the adapter.
        if name in await self.adapters():
            await self.post(f"{self._prefix}/unload_lora_adapter", {"lora_name": name})

    async def post(self, route: str, body: Json) -> None:
        try:
            async with self._admin.request(route, body) as response:
                status = response.status
                text = self._admin.without_key((await response.read()).decode(errors="replace"))[:500]
        except EngineUnavailable:
            raise
        except EngineError:
            raise self.refusal(f"refused the key for {route}") from None
        if status in (502, 503, 504):
            raise EngineUnavailable(f"{self.client.name} answered {status} to {route}: {text}")
        if status != 200:
            raise self.refusal(f"answered {status} to {route}: {text}")

    def refusal(self, problem: str) -> SetupError:
        return SetupError(f"{self.client.name} {problem}. {self._advice()}")

    async def aclose(self) -> None:
        await self.client.aclose()
        await self._admin.aclose()


def lora_flags(engine_type: str, rank: int, modules: list[str]) -> list[str]:
    """Return the flags, other than an admin key, with which a server takes adapters of this shape."""
    flags = ["--enable-lora", "--max-lora-rank", str(rank)]
    if engine_type == "vllm":
        return flags
    # SGLang would otherwise only log the weights that it has no module for.
    return [*flags, "--lora-target-modules", *modules, "--lora-strict-loading"]


def start_advice(config: GatewayConfig, flags: list[str], base: str, folder: Path) -> str:
    """Say how to start a server so that it takes the weights in a folder."""
    if config.engine_type == "vllm":
        needs = f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and {' '.join(flags)}"
    else:
        needs = f"{' '.join([*flags, '--admin-api-key KEY'])}, with that KEY given here as --engine-admin-key"
    return (
        f"Start it with {needs}. It must serve {base}, and see {folder} at that path. "
        "The weights there are private, so run it as the user who runs this command."
    )
