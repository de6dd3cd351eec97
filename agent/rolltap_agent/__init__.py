"""The agent's side of a Rolltap rollout on Bedrock AgentCore."""

from rolltap_agent.app import AgentCoreRuntimeApp

__all__ = ["AgentCoreRuntimeApp"]
