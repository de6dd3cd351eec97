"""Reads the results that agentcore-rl-toolkit's older app leaves in S3."""

import asyncio
import json
from functools import partial
from itertools import islice
from typing import Any

import boto3
import httpx
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from rolltap.agentcore.rate_limits import RateLimit
from rolltap.errors import AgentFailure, InfrastructureFailure, SetupError
from rolltap.sessions.records import AGENT_ERROR
from rolltap.utils.http import Connections
from rolltap.utils.retry import backoff, retry

# The app adds these keys to the handler's result. `payload` holds the API key.
_BOOKKEEPING = {"payload", "status_code", "stop_reason", "input_id", "s3_bucket", "result_key", "rewards"}
_FAULTS = (httpx.HTTPError, BotoCoreError, ClientError)
_ATTEMPTS = 10


class S3Results:
    def __init__(self, bucket: str, polls: RateLimit, poll_interval: float) -> None:
        self._bucket = bucket
        self._polls = polls
        self._poll_interval = poll_interval
        # boto3 checks the bucket and presigns; it sends no polls, so that none holds a thread.
        try:
            self._client = boto3.client("s3", config=Config(signature_version="s3v4"))
            headers = self._client.head_bucket(Bucket=bucket)["ResponseMetadata"]["HTTPHeaders"]
            if region := headers.get("x-amz-bucket-region"):
                self._client = boto3.client("s3", region, config=Config(signature_version="s3v4"))
        except (BotoCoreError, ClientError) as error:
            raise SetupError(
                f"Cannot use the bucket {bucket}: {error}. It needs s3:ListBucket and s3:GetObject."
            ) from None
        self._connections = Connections(self._client.meta.endpoint_url)

    async def wait(self, key: str) -> object:
        delays = backoff(0.25, self._poll_interval)
        while True:
            await asyncio.sleep(next(delays))
            try:
                body = await retry(partial(self._get, key), _FAULTS, islice(delays, _ATTEMPTS - 1))
            except _FAULTS:
                raise InfrastructureFailure(
                    "s3_unavailable", f"Cannot read s3://{self._bucket}/{key}."
                ) from None
            if body is not None:
                return _result(body)

    async def _get(self, key: str) -> bytes | None:
        """Return an object's content, or None if it is not there yet."""
        await self._polls.wait()
        place = {"Bucket": self._bucket, "Key": key}
        url = await asyncio.to_thread(self._client.generate_presigned_url, "get_object", place)
        response = await self._connections.send(httpx.Request("GET", url), read_timeout=60)
        if response.status_code == 403:
            raise SetupError(f"S3 refused to show s3://{self._bucket}/{key}. Allow s3:GetObject on it.")
        return None if response.status_code == 404 else response.raise_for_status().content

    async def aclose(self) -> None:
        await self._connections.aclose()


def _result(body: bytes) -> object:
    try:
        saved: dict[str, Any] = dict(json.loads(body))
    except (ValueError, TypeError):
        raise InfrastructureFailure("protocol_error", "The result in S3 is not a JSON object.") from None
    if saved.get("status_code", 200) != 200:
        raise AgentFailure(AGENT_ERROR, str(saved.get("stop_reason")))
    result = {key: value for key, value in saved.items() if key not in _BOOKKEEPING}
    rewards = saved.get("rewards")
    if rewards not in (None, []):
        result["reward"] = rewards[-1] if isinstance(rewards, list) else rewards
    return result
