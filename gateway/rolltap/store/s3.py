"""Reads and writes a store's published files under a prefix on S3."""

import io
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path

import boto3
import pyarrow as pa
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError

from rolltap.errors import SetupError, StoreUnavailable
from rolltap.store.objects import A, Entry, ObjectReplaced, T, mapped
from rolltap.utils.retry import backoff

_THREADS = 8
# Attempts are few, because callers retry for as long as suits them.
_CONFIG = Config(
    connect_timeout=5,
    read_timeout=20,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=4 * _THREADS,
)
_TAIL_BYTES = 1 << 18
_KEYS_PER_REQUEST = 1000
_UPDATE_ATTEMPTS = 12
# An object's metadata lists its latest updates, so that a writer whose reply was lost can find its own.
_UPDATES = "rolltap-updates"
_LISTED_UPDATES = 32
_TRANSIENT_CODES = ("InternalError", "SlowDown", "ServiceUnavailable", "RequestTimeout", "OperationAborted")


class _Conflict(StoreUnavailable):
    """Someone else changed the object first."""


class Bucket:
    remote = True

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._bucket, _, prefix = url.removeprefix("s3://").rstrip("/").partition("/")
        if not re.fullmatch(r"[\w.-]+", self._bucket):
            raise SetupError(f"{url} names no bucket. Give a store like s3://bucket/prefix.")
        self._prefix = f"{prefix}/" if prefix else ""
        try:
            # boto3's default session is not safe to share among threads.
            self._client = boto3.Session().client("s3", config=_CONFIG)
        except (BotoCoreError, ValueError) as error:
            raise SetupError(f"Cannot use {self.url}: {error}. Check your AWS configuration.") from None

    def has(self, folder: str) -> bool:
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=f"{self._prefix}{folder}/", PaginationConfig={"PageSize": 1}
        )
        # A page may be empty and not be the last.
        with self._errors():
            return any(page.get("Contents") for page in pages)

    def names(self, folder: str) -> list[str]:
        prefix = f"{self._prefix}{folder}/"
        names = []
        pages = self._client.get_paginator("list_objects_v2")
        with self._errors():
            for page in pages.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"):
                names += [entry["Key"] for entry in page.get("Contents", ())]
                names += [entry["Prefix"] for entry in page.get("CommonPrefixes", ())]
        return [name[len(prefix) :].rstrip("/") for name in names if name != prefix]

    def entries(self, folder: str) -> dict[str, Entry]:
        pages = self._client.get_paginator("list_objects_v2")
        with self._errors():
            return {
                entry["Key"].removeprefix(self._prefix): Entry(
                    entry["Size"], entry["LastModified"].timestamp()
                )
                for page in pages.paginate(Bucket=self._bucket, Prefix=f"{self._prefix}{folder}/")
                for entry in page.get("Contents", ())
            }

    def modified(self, key: str) -> float:
        with self._errors():
            return float(self._client.head_object(**self._location(key))["LastModified"].timestamp())

    def open(self, key: str) -> pa.NativeFile:
        unchanged: dict[str, str] = {}

        def fetch(span: str) -> tuple[bytes, int]:
            try:
                with self._errors():
                    reply = self._client.get_object(**self._location(key), Range=f"bytes={span}", **unchanged)
                    unchanged["IfMatch"] = reply["ETag"]
                    return reply["Body"].read(), int(reply["ContentRange"].rpartition("/")[2])
            except _Conflict:
                raise ObjectReplaced(f"{self.url}/{key} was replaced while it was read. Retry.") from None

        return pa.PythonFile(_Ranges(fetch), "r")

    def load(self, key: str) -> pa.Buffer:
        # The mapping outlives the file's name, and the disk gets the room back when the rows are dropped.
        with tempfile.NamedTemporaryFile(prefix="rolltap-") as file, self._errors():
            shutil.copyfileobj(self._client.get_object(**self._location(key))["Body"], file, 1 << 20)
            file.flush()
            return mapped(file.name)

    def get(self, key: str) -> bytes:
        with self._errors():
            return bytes(self._client.get_object(**self._location(key))["Body"].read())

    def put(self, key: str, content: Path | bytes) -> None:
        with (
            content.open("rb") if isinstance(content, Path) else nullcontext(content) as body,
            self._errors(),
        ):
            self._client.put_object(**self._location(key), Body=body)

    def update(self, key: str, change: Callable[[bytes | None], bytes]) -> None:
        update_id = secrets.token_hex(8)
        delays = islice(backoff(0.02, 2), _UPDATE_ATTEMPTS)
        old, condition, updates = self._current(key)
        # botocore sends a write again if its reply is lost, and that write then conflicts with itself.
        while update_id not in updates:
            if (delay := next(delays, None)) is None:
                raise _Conflict(f"Others kept changing {self.url}/{key}. Retry.")
            new = change(old)
            metadata = {_UPDATES: " ".join([*updates, update_id][-_LISTED_UPDATES:])}
            try:
                with self._errors():
                    self._client.put_object(**self._location(key), Body=new, Metadata=metadata, **condition)
                return
            # S3 answers If-Match with a 404 if the object has been deleted meanwhile.
            except (_Conflict, FileNotFoundError):
                time.sleep(delay)
            old, condition, updates = self._current(key)

    def append(self, key: str, content: bytes) -> None:
        # Conditional, since a request that has timed out may still land after a later one.
        self.update(key, lambda old: (old or b"") + content)

    def delete(self, keys: Iterable[str]) -> None:
        rest = iter(keys)
        while batch := [{"Key": self._prefix + key} for key in islice(rest, _KEYS_PER_REQUEST)]:
            with self._errors():
                reply = self._client.delete_objects(Bucket=self._bucket, Delete={"Objects": batch})
            # The request succeeds even if some keys fail, so botocore does not retry those.
            errors = reply.get("Errors", [])
            for error in errors:
                if error["Code"] not in _TRANSIENT_CODES:
                    fix = f"Allow s3:DeleteObject on {self.url}."
                    raise SetupError(f"S3 did not delete {error['Key']}: {error['Code']}. {fix}")
            if errors:
                raise self._outage(f"it did not delete {errors[0]['Key']} ({errors[0]['Code']})")

    def map(self, function: Callable[[A], T], items: Iterable[A]) -> Iterator[T]:
        rest = iter(items)
        with ThreadPoolExecutor(_THREADS, "rolltap-s3") as pool:
            while batch := list(islice(rest, 4 * _THREADS)):
                yield from pool.map(function, batch)

    def _location(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _current(self, key: str) -> tuple[bytes | None, dict[str, str], list[str]]:
        """Return an object's content, the condition that it is still so, and its latest updates' IDs."""
        try:
            with self._errors():
                reply = self._client.get_object(**self._location(key))
                content = reply["Body"].read()
        except FileNotFoundError:
            return None, {"IfNoneMatch": "*"}, []
        # Some servers and proxies change the case of a header's name.
        metadata = {name.lower(): value for name, value in reply["Metadata"].items()}
        return content, {"IfMatch": reply["ETag"]}, metadata.get(_UPDATES, "").split()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """Tell a missing key, a wrong setup and an outage apart."""
        try:
            yield
        except (NoCredentialsError, ParamValidationError) as error:
            raise self._refused(error) from None
        except BotoCoreError as error:
            raise self._outage(error) from None
        except ClientError as error:
            code = error.response["Error"]["Code"]
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if code in ("NoSuchKey", "404"):
                raise FileNotFoundError(str(error)) from None
            if status in (409, 412):
                raise _Conflict(f"Someone else was writing to {self.url}: {error}. Retry.") from None
            transient = status >= 500 or status in (408, 429) or code in _TRANSIENT_CODES
            raise (self._outage if transient else self._refused)(error) from None

    def _refused(self, error: Exception) -> SetupError:
        return SetupError(f"Cannot use {self.url}: {error}. Check the bucket, and your AWS credentials.")

    def _outage(self, error: object) -> StoreUnavailable:
        return StoreUnavailable(f"Cannot reach {self.url}: {error}. Retry once S3 is back.")


class _Ranges(io.RawIOBase):
    """Reads an object as a file, by range requests.

    The tail is fetched first, because it holds an Arrow file's footer and a shard's receipts.
    """

    def __init__(self, fetch: Callable[[str], tuple[bytes, int]]) -> None:
        self._fetch = fetch
        self._tail, self._size = fetch(f"-{_TAIL_BYTES}")
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        self._position = end = self._size if size < 0 else min(start + size, self._size)
        tail_start = self._size - len(self._tail)
        if start >= tail_start or start >= end:
            return self._tail[max(0, start - tail_start) : max(0, end - tail_start)]
        return self._fetch(f"{start}-{end - 1}")[0]
