"""The options that the commands which run rollouts share."""

from typing import Annotated

import typer

from rolltap.cli.options import option

AGENT, MODEL, PACE = "Agent and reward", "Model", "Pace"

AgentSpec = Annotated[
    str | None,
    option(
        "agent",
        "module:function, a URL or an AgentCore ARN. By default, a one-turn agent.",
        rich_help_panel=AGENT,
    ),
]
Evaluator = Annotated[
    str | None,
    option(
        "evaluator",
        "A built-in grader's name, or module:function. It outranks the agent's reward.",
        rich_help_panel=AGENT,
    ),
]
SandboxSpec = Annotated[
    str | None,
    option(
        "sandbox",
        "Where generated code is graded: an ARN, a URL, or `local` (not isolated).",
        rich_help_panel=AGENT,
    ),
]
FailureReward = Annotated[
    float, option("failure-reward", "The reward of an agent that fails or times out.", rich_help_panel=AGENT)
]
S3Bucket = Annotated[
    str | None, option("s3-bucket", "For agents that leave their results in S3.", rich_help_panel=AGENT)
]
AdvertiseUrl = Annotated[
    str | None, option("advertise-url", "The gateway's address as agents reach it.", rich_help_panel=AGENT)
]
Host = Annotated[str, option("host", "Where this command's own gateway listens.", rich_help_panel=MODEL)]
Port = Annotated[
    int,
    option(
        "port",
        "That gateway's port. By default, that of --advertise-url, or a free one.",
        min=0,
        max=65535,
        rich_help_panel=MODEL,
    ),
]
AdminKey = Annotated[
    str | None,
    option("admin-key", "The gateway's admin key. Made up if one is needed.", rich_help_panel=MODEL),
]
MaxTokens = Annotated[
    int | None, option("max-tokens", "The most tokens in one reply.", min=1, rich_help_panel=MODEL)
]
TurnBudget = Annotated[
    int | None, option("turn-budget", "The most model calls in one rollout.", min=1, rich_help_panel=MODEL)
]
Concurrency = Annotated[int, option("concurrency", "The most rollouts at once.", min=1, rich_help_panel=PACE)]
Timeout = Annotated[
    float, option("timeout", "Seconds that an agent has for a rollout.", min=0.001, rich_help_panel=PACE)
]
StartRate = Annotated[float, option("start-rate", "Runtime sessions started a second.", rich_help_panel=PACE)]
PollRate = Annotated[float, option("poll-rate", "Polls a second.", rich_help_panel=PACE)]
StopRate = Annotated[float, option("stop-rate", "Runtime sessions stopped a second.", rich_help_panel=PACE)]


def typed(context: typer.Context, name: str) -> bool:
    """Whether a parameter was given on the command line."""
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def given(context: typer.Context, name: str) -> bool:
    """Whether a parameter was given at all: as a flag, as a variable, or in the project's file."""
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"
