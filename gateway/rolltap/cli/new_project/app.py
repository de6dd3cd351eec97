"""Serves the agent on Bedrock AgentCore, or under `rolltap runtime`."""

from types import SimpleNamespace
from typing import Any

from agent import solve
from rolltap_agent import AgentCoreRuntimeApp

app = AgentCoreRuntimeApp()


@app.entrypoint
async def rollout(payload: dict[str, Any]) -> dict[str, Any]:
    config = {"sampling_params": None} | payload.pop("_config")
    result: dict[str, Any] = await solve(payload, SimpleNamespace(**config))
    return result


if __name__ == "__main__":
    app.run()
