"""Replies of S3's that are easy to misread, made by changing moto's on their way back."""

from types import SimpleNamespace

import pytest

from rolltap.errors import StoreUnavailable
from rolltap.store import s3 as s3_store
from tests.support import stores

s3 = stores.s3


@pytest.fixture
def sleeps(monkeypatch):
    sleeps = []
    monkeypatch.setattr(s3_store, "time", SimpleNamespace(sleep=sleeps.append))
    return sleeps


@pytest.fixture
def bucket(s3, sleeps):
    return s3_store.Bucket(s3.new_store())


def test_an_empty_page_is_not_the_end_of_a_listing(bucket):
    def empty_all_but_the_last(parsed, **_):
        if parsed["IsTruncated"]:
            del parsed["Contents"]

    for name in ("a", "b"):
        bucket.put(f"shards/{name}", b"")
    bucket._client.meta.events.register("after-call.s3.ListObjectsV2", empty_all_but_the_last)
    assert bucket.has("shards") and not bucket.has("index")


@pytest.mark.parametrize(("before", "between"), [(b"", b""), (b"old\n", b""), (b"old\n", b"rival\n")])
def test_a_write_that_landed_and_is_sent_again_counts_once(bucket, before, between):
    rival, statuses = s3_store.Bucket(bucket.url), []

    def lose_the_first_reply(response, **_):
        statuses.append(response[0].status_code)
        if len(statuses) > 1:
            return None
        if between:
            rival.append("log", between)
        # botocore takes this for the delay before its retry.
        return 0

    if before:
        bucket.put("log", before)
    bucket._client.meta.events.register_first("needs-retry.s3.PutObject", lose_the_first_reply)
    bucket.append("log", b"line\n")
    assert statuses == [200, 412]
    assert bucket.get("log") == before + b"line\n" + between


def test_a_rivals_equal_write_is_not_taken_for_ones_own(bucket):
    def add_one(old):
        if old is None:
            bucket.append("count", b"1")
        return (old or b"") + b"1"

    bucket.update("count", add_one)
    assert bucket.get("count") == b"11"


def test_an_update_of_an_object_that_is_deleted_meanwhile_starts_again(bucket):
    def change(old):
        bucket.delete(["key"])
        return (old or b"") + b"new"

    bucket.put("key", b"old")
    bucket.update("key", change)
    assert bucket.get("key") == b"new"


def test_an_update_that_always_loses_backs_off_and_gives_up(bucket, sleeps, monkeypatch):
    def change(old):
        bucket.put("key", (old or b"") + b"x")
        return b"mine"

    monkeypatch.setattr(s3_store, "_UPDATE_ATTEMPTS", 3)
    with pytest.raises(StoreUnavailable, match="kept changing"):
        bucket.update("key", change)
    assert bucket.get("key") == b"xxx" and len(sleeps) == 3 and sleeps == sorted(sleeps)
