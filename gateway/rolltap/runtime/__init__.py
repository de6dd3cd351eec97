"""A local stand-in for the data plane of Bedrock AgentCore."""
