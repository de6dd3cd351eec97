"""Sessions as Arrow rows."""

from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
import pyarrow as pa
from xxhash import xxh3_64

from rolltap.chat import Json
from rolltap.sessions.branches import Branch, branches
from rolltap.sessions.records import MAIN_LABEL
from rolltap.sessions.session import Session
from rolltap.store.schema import ROWS


def checksum(token_ids: np.ndarray, loss_mask: np.ndarray, logprobs: np.ndarray) -> int:
    """Arrow files have none of their own."""
    digest = xxh3_64()
    for array in (token_ids, loss_mask, logprobs):
        digest.update(array.data)
    return digest.intdigest()


def to_batch(sessions: Iterable[Session]) -> pa.RecordBatch:
    return pa.RecordBatch.from_pylist([row for session in sessions for row in _rows(session)], schema=ROWS)


def _rows(session: Session) -> Iterator[Json]:
    spec, seal, outcome, found = session.spec, session.seal, session.outcome, branches(session)
    shared = {
        "session_id": session.id,
        "group_id": spec.group_id,
        "run_id": spec.run_id,
        "task_id": spec.task_id,
        "split": spec.split,
        "attempt": spec.attempt,
        "step": spec.step,
        "rows": len(found),
        "status": seal.status if seal else "open",
        "cause": seal.cause if seal else None,
        "finished_at": _microseconds(seal.at) if seal else None,
        "metadata": _json((spec.metadata or {}) | (outcome.metadata or {})),
    }
    for index, columns in enumerate([_sequence(branch) for branch in found] or [_NO_SEQUENCE]):
        reward = (outcome.rewards or {}).get(columns["label"], outcome.reward)
        yield shared | columns | {"row": index, "reward": reward}


_NO_SEQUENCE: Json = {
    **{name: [] for name in ("token_ids", "loss_mask", "logprobs", "turns", "versions")},
    "label": MAIN_LABEL,
    "messages": "[]",
    "tools": "[]",
}


def _sequence(branch: Branch) -> Json:
    last = branch.nodes[-1]
    token_ids = np.frombuffer(b"".join(last.tokens()), "<i4")
    loss_mask = np.zeros(last.length, np.uint8)
    logprobs = np.zeros(last.length, np.float32)
    turns, versions = [], []
    for node in branch.nodes:
        turn = node.turn
        start, end = node.length - turn.sampled_count, node.length
        if node in branch.trained:
            loss_mask[start:end] = 1
            logprobs[start:end] = np.frombuffer(turn.logprobs, "<f4")
        turns.append(
            {
                "start": start,
                "end": end,
                "finish_reason": turn.finish_reason if node.delivered else "abandoned",
                "sampling": turn.sampling,
                "logprob_mode": turn.logprob_mode,
                "started_at": _microseconds(turn.started_at),
                "seconds": turn.seconds,
            }
        )
        for span in turn.versions:
            versions.append({"start": start + span.start, "end": start + span.end, "version": span.version})
    routed = [node.turn.experts for node in branch.nodes]
    return {
        "routed_experts": np.frombuffer(b"".join(routed), "<i2") if all(routed) else None,
        "images": [msgspec.structs.asdict(span) for span in last.images] or None,
        "processor": next((node.turn.processor for node in branch.nodes if node.turn.processor), None),
        "token_ids": token_ids,
        "checksum": checksum(token_ids, loss_mask, logprobs),
        "loss_mask": loss_mask,
        "logprobs": logprobs,
        "label": branch.label,
        "fork": branch.fork,
        "turns": turns,
        "versions": versions,
        "messages": _json([message.as_json() for message in last.conversation()]),
        "tools": last.setup.tools_json,
    }


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
