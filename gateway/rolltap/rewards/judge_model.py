"""Asks a judge's model for a verdict, and tells its outages from what a rollout's text brought about."""

import re
from collections.abc import Callable
from typing import TypeVar

import msgspec

from rolltap.config import JudgeConfig
from rolltap.errors import RewardError, SetupError
from rolltap.protocols.faults import Fault
from rolltap.rewards.chat_client import ChatClient
from rolltap.sessions.records import JUDGE_LABEL, JUDGE_UNAVAILABLE
from rolltap.tasks.answers import without_thinking
from rolltap.utils.http import key_in
from rolltap.utils.json import Json

T = TypeVar("T")

_ASKED_AT_MOST = 3
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
# Not every provider takes these, and a verdict can do without them.
_OPTIONAL = ("temperature", "response_format")


class TooLongToJudge(RewardError):
    """The judge's context cannot hold what it was sent."""


class JudgeModel:
    def __init__(self, config: JudgeConfig) -> None:
        if not (config.judge_url and config.judge_model):
            raise SetupError("A judge needs --judge-url, an OpenAI-compatible API, and --judge-model.")
        key = key_in(config.judge_key_env, "--judge-key-env")
        headers = {"X-Rolltap-Label": JUDGE_LABEL}
        self._client = ChatClient("judge", JUDGE_UNAVAILABLE, config.judge_url, key, headers)
        self._name = config.judge_model
        # The parameters that the provider has refused by name.
        self._refused: set[str] = set()

    async def ask(self, instructions: str, data: Json, schema: Json, read: Callable[[str], T]) -> T:
        """Return the verdict. `read` raises ValueError for a reply that is none, and it is asked again."""
        content = msgspec.json.encode(data, enc_hook=str).decode()
        body = {
            "model": self._name,
            "messages": [{"role": "system", "content": instructions}, {"role": "user", "content": content}],
            # Equal work must get equal verdicts, or noise becomes an advantage.
            "temperature": 0,
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "verdict", "strict": True, "schema": schema},
            },
        }
        body = {name: value for name, value in body.items() if name not in self._refused}
        for _ in range(_ASKED_AT_MOST):
            reply = await self._reply(body)
            # All of the reply must be the verdict, since a part of it could be quoted from the agent.
            text = (
                reply.strip() if reply.lstrip().startswith(("{", "```")) else without_thinking(reply).strip()
            )
            try:
                return read(fenced[1] if (fenced := _FENCED.fullmatch(text)) else text)
            except (ValueError, msgspec.DecodeError) as error:
                problem = f"{error}. It replied: {reply!r:.300}"
                # A greedy judge would say the same again.
                body.pop("temperature", None)
        raise RewardError(f"The judge gave no usable verdict in {_ASKED_AT_MOST} replies: {problem}")

    async def _reply(self, body: Json) -> str:
        """Return the judge's text. The parameters that its provider refuses are taken out of `body`."""
        answer = await self._client.complete(body)
        if not isinstance(answer, Fault):
            if answer.refusal:
                raise RewardError(f"The judge refused to assess it: {answer.refusal}")
            return answer.text
        if answer.param in _OPTIONAL and answer.param in body:
            self._refused.add(answer.param)
            del body[answer.param]
            return await self._reply(body)
        if answer.kind == "rejected" and body.pop("response_format", None):
            return await self._reply(body)
        problem = self._client.described(answer)
        if answer.kind == "setup":
            raise self._client.misconfigured(problem)
        raise TooLongToJudge(problem) if answer.kind == "overflow" else RewardError(problem)
