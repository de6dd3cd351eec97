"""Stores filled without a gateway, in a folder or on moto's S3."""

import logging
import struct
import threading
import time
import uuid
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from urllib.parse import unquote

import boto3
import msgspec
import pytest
from botocore.config import Config
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, MotoRequestHandler, create_backend_app
from werkzeug.serving import make_server

from rolltap.chat import Image, Message
from rolltap.sessions.records import ImageSpan, Opened, Outcome, Recorded, Sealed, SessionSpec, Turn
from rolltap.sessions.session import Session
from rolltap.store import s3 as s3_store
from rolltap.store.images import write_image
from rolltap.store.rows import Provenance
from rolltap.store.writer import StoreWriter


class Producer:
    """Does to a store what a gateway does."""

    def __init__(self, store, **options):
        self.store = StoreWriter(store, Provenance("model", "tokenizer", "template"), **options)
        self.recovered = {session.id: session for session in self.store.recover(Session)}

    def open(self, name, opened_at=None, **spec):
        session = Session(
            Opened(name, msgspec.json.encode(SessionSpec(**spec)), opened_at or time.time(), False)
        )
        self.store.append(session.opened)
        return session

    def turn(self, session, tokens=4, images=(), users=()):
        index, digests = len(session.nodes), [write_image(self.store.path, data) for data in images]
        turn = Turn(
            index=index,
            parent=index - 1 if index else None,
            messages=[
                Message(
                    "user", f"turn {index} of {session.id}", images=tuple(Image(digest=d) for d in digests)
                )
            ],
            reply=Message("assistant", "yes"),
            label="main",
            prompt=struct.pack("<i", len(session.id)) * tokens,
            standalone=not index,
            sampled=struct.pack("<i", 7),
            logprobs=struct.pack("<f", -1),
            versions=[],
            finish_reason="stop",
            sampling="{}",
            logprob_mode="raw",
            started_at=time.time(),
            seconds=0,
            request=b"",
            images=tuple(ImageSpan(digest, 0, 1) for digest in digests),
        )
        self._record(session, Recorded(session.id, [turn], users))
        return session

    def seal(self, session, at=None):
        outcome = msgspec.json.encode(Outcome(reward=1.0))
        self._record(session, Sealed(session.id, outcome, "completed", None, at or time.time()))
        self.store.retire(session)

    def finish(self, *names, tokens=4, at=None, images=(), **spec):
        for name in names:
            self.seal(self.turn(self.open(name, **spec), tokens, images), at)

    async def shard(self, *names, **options):
        self.finish(*names, **options)
        return await self.store.flush()

    def close(self):
        if self.store:
            self.store.close()
            self.store = None

    def _record(self, session, event):
        self.store.append(event)
        session.apply(event)


# A new one of either would load S3's description again. Tests keep apart by their buckets.
_session = cache(boto3.Session)
_moto = DomainDispatcherApplication(create_backend_app)


class S3:
    """moto's server, behind a door that logs requests and can turn them away."""

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._server = make_server("127.0.0.1", 0, self._door, True, request_handler=MotoRequestHandler)
        # moto is not made for requests that overlap.
        self._one_at_a_time = threading.Lock()
        self._refuses = None
        self.requests = []
        self.url = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.client = _session().client("s3", endpoint_url=self.url)

    def new_store(self):
        bucket, region = uuid.uuid4().hex, {"LocationConstraint": "us-west-2"}
        self.client.create_bucket(Bucket=bucket, CreateBucketConfiguration=region)
        return f"s3://{bucket}/some/prefix"

    @contextmanager
    def down(self, refuses=lambda request: True):
        self._refuses = refuses
        try:
            yield
        finally:
            self._refuses = None

    def close(self):
        self._server.shutdown()

    def _door(self, environ, respond):
        request = unquote(f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}?{environ['QUERY_STRING']}")
        self.requests.append(request)
        if (refuses := self._refuses) and refuses(request):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            respond("503 Service Unavailable", [])
            return [b""]
        with self._one_at_a_time:
            return list(_moto(environ, respond))


@pytest.fixture
def s3(monkeypatch):
    with closing(S3()) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", server.url)
        monkeypatch.setattr(s3_store, "_CONFIG", Config(retries={"total_max_attempts": 1}))
        monkeypatch.setattr(boto3, "Session", _session)
        yield server


@pytest.fixture
def produce():
    """Makes producers, and closes them."""
    with ExitStack() as stack:
        yield lambda store, **options: stack.enter_context(closing(Producer(store, **options)))


def names(table):
    return sorted(table["session_id"].to_pylist())
