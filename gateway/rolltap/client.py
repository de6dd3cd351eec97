"""Defines `rolltap.GatewayClient`, which makes a gateway's session calls over HTTP."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import quote

import httpx
import msgspec
import pyarrow as pa

from rolltap.errors import GatewayUnreachable, InvalidRequest, RolltapError, SetupError, TransientError
from rolltap.sampling import History
from rolltap.sessions.records import Forgotten, SessionHandle, SessionSummary
from rolltap.utils.http import httpx_client

# httpx's pool slows down with its queue, so calls wait their turn outside it.
_CONNECTIONS = 16

ByTurn = Mapping[str, float | None] | Mapping[int, float | None] | Sequence[float | None]


class _Pool(NamedTuple):
    http: httpx.AsyncClient
    slots: asyncio.Semaphore


class GatewayClient:
    """Opens, finishes, rewards and reads sessions. A refusal raises RolltapError, with `status` and `code`.

    Args:
        url: The gateway's address, with or without `/v1`.
        admin_key: Its `--admin-key`, if it has one.
        timeout: Seconds to wait for each response.
    """

    def __init__(self, url: str, *, admin_key: str | None = None, timeout: float = 120) -> None:
        if not url.startswith(("http://", "https://")):
            raise SetupError(f"{url!r} is not a gateway's URL. Give one like http://127.0.0.1:8100.")
        self.url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        self.has_admin_key = admin_key is not None
        if admin_key is not None:
            self._headers["Authorization"] = f"Bearer {admin_key}"
        self._timeout = timeout
        self._pools: dict[asyncio.AbstractEventLoop, _Pool] = {}

    async def open_session(
        self,
        session_id: str | None = None,
        *,
        group_id: str | None = None,
        run_id: str | None = None,
        task_id: str | None = None,
        attempt: int | None = None,
        split: str | None = None,
        step: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        sampling_defaults: Mapping[str, Any] | None = None,
        sampling_overrides: Mapping[str, Any] | None = None,
        turn_budget: int | None = None,
        token_budget: int | None = None,
        stream_interval: int | None = None,
        vary_seed: bool = False,
        history: History | None = None,
        policy_names: Sequence[str] | None = None,
        requires_calls: bool = False,
    ) -> SessionHandle:
        """Open a session, and return the `base_url` and `api_key` for its agent.

        Args:
            session_id: Its name. By default a UUID.
            group_id: Rollouts with the same one share a baseline.
            run_id, task_id, attempt, split, step, metadata: Copied to its rows.
            sampling_defaults: Sampling parameters that apply where the agent gives none.
            sampling_overrides: Sampling parameters that replace the agent's.
            turn_budget, token_budget: The most turns, and sampled tokens, over all its branches.
            stream_interval: Tokens in each burst of a streamed reply.
            vary_seed: Mix a call's `seed` with the task, step and attempt, so that rollouts differ.
            history: `append` or `template`, in place of the gateway's `--history`.
            policy_names: The values of `model` that mean the policy. An empty list allows any one name.
            requires_calls: Exclude the session if it ends without a call to the policy.
        """
        body = {
            "session_id": session_id,
            "group_id": group_id,
            "run_id": run_id,
            "task_id": task_id,
            "attempt": attempt,
            "split": split,
            "step": step,
            "metadata": metadata,
            "sampling_defaults": sampling_defaults,
            "sampling_overrides": sampling_overrides,
            "turn_budget": turn_budget,
            "token_budget": token_budget,
            "stream_interval": stream_interval,
            "vary_seed": vary_seed,
            "history": history,
            "policy_names": policy_names,
            "requires_calls": requires_calls,
        }
        return msgspec.json.decode(await self._request("POST", "/sessions", body), type=SessionHandle)

    async def finish_session(
        self,
        session_id: str,
        *,
        reward: float | None = None,
        rewards: Mapping[str, float] | None = None,
        status: Literal["completed", "truncated", "failed", "excluded"] | None = None,
        cause: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        turn_rewards: ByTurn | None = None,
        group_id: str | None = None,
        reason: str | None = None,
        metrics: Mapping[str, float | str] | None = None,
    ) -> SessionSummary:
        """End a session, and cancel its running calls. Repeating the same request is harmless.

        Args:
            reward: A finite number. None leaves the rollout unscored.
            rewards: Rewards by label, which replace `reward` in the rows with that label.
            status: By default `completed` or `truncated`. After an outage, the gateway makes it `excluded`.
            cause: A short name for why it ended so.
            metadata: Merged over the session's own.
            turn_rewards: By a reply's `id` or a turn's number, or a list with one for each turn.
            group_id, reason, metrics: As for `reward_session`.
        """
        _check_finite(reward, rewards, turn_rewards, metrics)
        body: dict[str, Any] = {
            "reward": reward,
            "rewards": rewards,
            "status": status,
            "cause": cause,
            "metadata": metadata,
            "turn_rewards": turn_rewards,
            "group_id": group_id,
            "reason": reason,
            "metrics": metrics,
        }
        data = await self._request("POST", f"{_path(session_id)}/finish", body)
        return msgspec.json.decode(data, type=SessionSummary)

    async def reward_session(
        self,
        session_id: str,
        reward: float | msgspec.UnsetType | None = msgspec.UNSET,
        *,
        choice: int | None = None,
        rewards: Mapping[str, float] | None = None,
        turn_rewards: ByTurn | None = None,
        group_id: str | None = None,
        reason: str | None = None,
        metrics: Mapping[str, float | str] | None = None,
        status: Literal["completed", "truncated", "failed", "excluded"] | None = None,
        cause: str | None = None,
    ) -> str:
        """Score a session or rate a reply at any time, and return the session's ID.

        Args:
            session_id: The session's ID, or the `id` of any of its replies.
            reward: With a session's ID, its outcome's reward. With a reply's, the rating of that reply
                alone, which None takes back.
            choice: The index of the choice that is rated, if the reply has several.
            rewards, turn_rewards: As for `finish_session`. A turn's None takes its reward back.
            group_id: Moves the session to this group.
            reason, metrics: Kept in its rows' metadata, and shown in the viewer.
            status, cause: Correct how a finished session ended, unless an outage excluded it.
        """
        _check_finite(reward, rewards, turn_rewards, metrics)
        fields = {
            "choice": choice,
            "rewards": rewards,
            "turn_rewards": turn_rewards,
            "group_id": group_id,
            "reason": reason,
            "metrics": metrics,
            "status": status,
            "cause": cause,
        }
        body: dict[str, Any] = {name: value for name, value in fields.items() if value is not None}
        if reward is not msgspec.UNSET:
            body["reward"] = reward
        data = await self._request("POST", f"{_path(session_id)}/reward", body)
        return str(msgspec.json.decode(data)["session_id"])

    async def get_session(self, session_id: str) -> SessionSummary:
        """Return a session's status, reward, and counts of turns, rows and tokens."""
        return msgspec.json.decode(await self._request("GET", _path(session_id)), type=SessionSummary)

    async def rows(self, session_id: str) -> pa.Table:
        """Return a session's rows, whether it is open, finished or already in a shard."""
        return pa.ipc.open_stream(await self._request("GET", f"{_path(session_id)}/rows")).read_all()

    async def image(self, digest: str) -> bytes:
        """Return the PNG or JPEG file that a row's `images` column names."""
        return await self._request("GET", f"/images/{quote(digest, safe='')}")

    async def discard_session(self, session_id: str) -> None:
        """Drop an open session, so that it leaves no rows. Its ID cannot be used again."""
        await self._request("DELETE", _path(session_id))

    async def forget(self, *, user: str | None = None, session_id: str | None = None) -> Forgotten:
        """Remove a user's conversations, or one session, from the store for good.

        Return the number of `sessions` that went, and the `first_release` that learned from them, if any.
        """
        data = await self._request("POST", "/forget", {"user": user, "session_id": session_id})
        return msgspec.json.decode(data, type=Forgotten)

    async def flush(self) -> list[str]:
        """Wait until every finished session is in a shard, and return the shards' names."""
        names: list[str] = msgspec.json.decode(await self._request("POST", "/flush"))["shards"]
        return names

    async def aclose(self) -> None:
        if pool := self._pools.pop(asyncio.get_running_loop(), None):
            await pool.http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _pool(self) -> _Pool:
        """Return this event loop's connections. Trainers call from several loops, which cannot share them."""
        loop = asyncio.get_running_loop()
        if loop not in self._pools:
            self._pools = {known: pool for known, pool in self._pools.items() if not known.is_closed()}
            http = httpx_client(self.url, headers=self._headers, timeout=self._timeout)
            self._pools[loop] = _Pool(http, asyncio.Semaphore(_CONNECTIONS))
        return self._pools[loop]

    async def _request(self, method: str, path: str, body: dict[str, Any] | None = None) -> bytes:
        try:
            content = None if body is None else msgspec.json.encode(body, enc_hook=_encodable)
        except TypeError as error:
            raise InvalidRequest(f"This cannot be sent as JSON: {error}.") from None
        pool = self._pool()
        try:
            async with pool.slots:
                response = await pool.http.request(method, self.url + path, content=content)
        except httpx.TransportError as error:
            reason = str(error) or type(error).__name__
            raise GatewayUnreachable(
                f"Cannot reach the gateway at {self.url}: {reason}. Is it running?"
            ) from None
        if not response.is_success:
            raise _refusal(response, self.url)
        return response.content


async def gateway_status(client: GatewayClient, route: Literal["/healthz", "/readyz"]) -> dict[str, Any]:
    data = await client._request("GET", route)
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except msgspec.DecodeError:
        raise SetupError(f"{client.url} is not a Rolltap gateway.") from None


def _path(session_id: str) -> str:
    return f"/sessions/{quote(session_id, safe='')}"


def _check_finite(*rewards: Any) -> None:
    """Refuse NaN and infinity, which JSON would turn into null, meaning that there is no reward."""
    for value in map(_plain, rewards):
        if isinstance(value, Mapping):
            _check_finite(*value.values())
        elif isinstance(value, list | tuple):
            _check_finite(*value)
        elif isinstance(value, float) and not math.isfinite(value):
            raise InvalidRequest(f"A reward must be a finite number, not {value}.", param="reward")


def _plain(value: Any) -> Any:
    """Convert numpy's and torch's numbers to Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _encodable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if (plain := _plain(value)) is value:
        raise TypeError(f"it holds a {type(value).__name__}")
    return plain


def _refusal(response: httpx.Response, url: str) -> RolltapError:
    kind = TransientError if response.status_code in (429, 503) else RolltapError
    try:
        body = response.json()["error"]
        error = kind(body["message"], param=body["param"])
        error.code = body["code"]
    except (ValueError, LookupError, TypeError):
        error = kind(f"{url} answered {response.status_code}, and not as a Rolltap gateway would.")
    error.status = response.status_code
    return error
