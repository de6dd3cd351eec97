"""Conversations and releases for the viewer to show, written without a gateway."""

import secrets
import time

import msgspec

from rolltap.chat import Message
from rolltap.sampling import VersionSpan
from rolltap.sessions.records import Recorded, Rewarded, RewardRecord, Sealed, Turn, packed
from rolltap.store.catalog import Catalog
from rolltap.store.evidence import Evidence, HeldOut, Measure, Observation
from rolltap.store.releases import Judged, Proposed, ReleaseLog, RolledBack, Validated
from rolltap.viewer import queries


def converse(producer, name, turns=1, version="v0", label="main", standalone=False, **spec):
    session = producer.open(name, **spec)
    for index in range(turns):
        turn = Turn(
            index=index,
            parent=index - 1 if index else None,
            messages=[Message("user", f"Question {index} of {name}?")],
            reply=Message("assistant", f"Answer {index}."),
            label=label,
            prompt=packed("i", [1, 2]),
            standalone=standalone or not index,
            sampled=packed("i", [7]),
            logprobs=packed("f", [-1]),
            versions=[VersionSpan(start=0, end=1, version=version)],
            finish_reason="stop",
            sampling="{}",
            logprob_mode="raw",
            started_at=1e9 + index,
            seconds=0,
            request=b"",
            reply_id=secrets.token_hex(12),
        )
        producer._record(session, Recorded(name, [turn]))
    return session


def record(producer, session, **rewards):
    producer._record(session, Rewarded(session.id, RewardRecord(session.id, time.time(), **rewards)))


def finish(producer, session, **outcome):
    sealed = Sealed(session.id, msgspec.json.encode(outcome), "completed", None, time.time())
    producer._record(session, sealed)
    producer.store.retire(session)


def listed(known, **query):
    known.refresh()
    return [session["session_id"] for session in queries.sessions(known, queries.Query(**query))["sessions"]]


def log_releases(store):
    """Log that v1 is live, v2 was refused, v3 was rolled back, and v4 is on trial."""

    def proposed(version, share=0.1):
        return Proposed(
            version=version, adapter=f"v{version}-a", model="m", parent=1 if version > 1 else 0,
            run_id="follow", step=10 * version, share=share,
        )  # fmt: skip

    def judged(version, state, reason, ups, rival, rival_ups):
        return Judged(
            version=version, state=state, reason=reason,
            evidence=evidence(ups), rival=rival, rival_evidence=evidence(rival_ups),
        )  # fmt: skip

    def evidence(ups):
        rated = Evidence.of(Observation(float(number < ups), number < 2, 0, 0.25) for number in range(100))
        return msgspec.structs.replace(rated, unanswered=Measure.of([number < 5 for number in range(100)]))

    events = [
        proposed(1, share=0),
        Validated(version=0, validation="0a1b2c3d", evidence=evidence(41), held_out=HeldOut(0.41)),
        Validated(version=1, validation="0a1b2c3d", evidence=evidence(62), held_out=HeldOut(0.62)),
        judged(1, "released", "Its held-out reward is 0.620, and v0 has 0.410.", 62, 0, 41),
        proposed(2),
        judged(2, "refused", "Its mean rating is 0.300, and v1 has 0.600.", 30, 1, 60),
        proposed(3),
        judged(3, "released", "Its mean rating is 0.650, and v1 has 0.610.", 65, 1, 61),
        RolledBack(version=1),
        proposed(4),
    ]
    return ReleaseLog(Catalog(store).objects).add(lambda history: events)
