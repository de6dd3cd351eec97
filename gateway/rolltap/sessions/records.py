"""Defines a session's records. These types are the journal's format: fields may be added, never changed."""

import struct
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, TypedDict, TypeVar

import numpy as np
import xxhash
from msgspec import Meta, Struct, field, structs

from rolltap.chat import FinishReason, ImageSpan, Message, TemplateInputs
from rolltap.sampling import Alternatives, History, LogprobMode, Sampling, SamplingMask, VersionSpan
from rolltap.utils.json import Json

Status = Literal["completed", "truncated", "failed", "excluded", "expired"]
# The statuses whose rewards say something about the policy.
SCORED = ("completed", "truncated", "failed")
MAIN_LABEL = "main"
# Titles, probes and the like, which are no part of the task.
SIDE_LABEL = "side"
# The calls of Rolltap's own judges, if a gateway serves them. They are never trained.
JUDGE_LABEL = "rolltap-judge"
# The calls that are not the policy's work on its task. They are not trained, imitated or exported by default.
UNTRAINED_LABELS = frozenset({SIDE_LABEL, "judge", "user", JUDGE_LABEL})
# The cause that says only that an agent raised.
AGENT_ERROR = "agent_error"
TIMEOUT = "timeout"
ENGINE_STALLED = "engine_stalled"
JUDGE_UNAVAILABLE = "judge_unavailable"
EVALUATOR_UNAVAILABLE = "evaluator_unavailable"
EVALUATOR_TIMEOUT = "evaluator_timeout"
# With these causes, a rollout has a result, and whatever scores it was down.
SCORING_OUTAGES = (JUDGE_UNAVAILABLE, EVALUATOR_UNAVAILABLE)
# With these causes, scoring broke on the rollout's result.
SCORING_FAILURES = ("invalid_reward", EVALUATOR_TIMEOUT)
SCORING_CAUSES = (*SCORING_FAILURES, *SCORING_OUTAGES)
MODEL_UNAVAILABLE = "model_unavailable"
MODEL_UNREACHABLE = "model_unreachable"
NO_MODEL_CALL = "no_model_call"
# These two causes show a set-up that no rollout can get past.
PROVIDER_REFUSED = "provider_refused"
SECOND_MODEL = "second_model"
# The metadata key that keeps why an agent failed, where its rollout also could not be scored.
AGENT_FAILURE = "agent_failure"
# The metric that counts the calls to a provider that its rows leave out.
UNRECORDED_CALLS = "unrecorded_calls"

# IDs go into URL paths and headers as they are.
SESSION_ID_PATTERN = r"\A[A-Za-z0-9_][A-Za-z0-9_.:@+=~-]{0,255}\Z"
Positive = Annotated[int, Meta(ge=1, le=2**63 - 1)]
# Rewards by a reply's ID or a turn's number, or a list with one for each turn. None takes a reward back.
TurnRewards = dict[str, float | None] | list[float | None]
K = TypeVar("K")
V = TypeVar("V")


def untrained_labels(skipped: Iterable[str] = (), trained: Iterable[str] = ()) -> frozenset[str]:
    """Return the labels to leave out of training, given those that the user skips and asks for."""
    return UNTRAINED_LABELS.difference(trained).union(skipped, [JUDGE_LABEL])


class SessionSpec(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """This is the body of `POST /sessions`."""

    session_id: str | None = None
    group_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    attempt: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    split: str | None = None
    step: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    metadata: Json | None = None
    sampling_defaults: Sampling | None = None
    sampling_overrides: Sampling | None = None
    turn_budget: Positive | None = None
    token_budget: Positive | None = None
    stream_interval: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    vary_seed: bool = False
    history: History | None = None
    # The values of a call's `model` that mean the policy. An empty list allows any one, and None allows all.
    policy_names: list[str] | None = None
    # Whether to exclude the session if it never calls the policy, since its outcome then says nothing.
    requires_calls: bool = False

    @property
    def is_rollout(self) -> bool:
        """Say whether a driver or a trainer opened the session. Any other may have a person reading it."""
        return not (self.task_id is None and self.group_id is None and self.step is None)


class Reward(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A reward comes from an agent, an evaluator or a request, and changes only the fields that it sets."""

    reward: float | None = None
    # Rewards by label, which replace `reward` in the rows with that label.
    rewards: dict[str, float] | None = None
    turn_rewards: TurnRewards | None = None
    group_id: str | None = None
    reason: str | None = None
    metrics: dict[str, float | str] | None = None
    status: Literal["completed", "truncated", "failed", "excluded"] | None = None
    cause: str | None = None


class Outcome(Reward, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """This is the body of `POST /sessions/{id}/finish`, which is a reward that also ends its session."""

    metadata: Json | None = None


class PostedReward(Reward, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """This is the body of `POST /sessions/{id}/reward`. With a reply's ID, `reward` is its rating."""

    # The index of the choice that is rated, if the reply has several.
    choice: Annotated[int, Meta(ge=0)] | None = None


class Rating(Struct, frozen=True):
    """A rating judges one reply, and counts for no other. A value of None takes it back."""

    reply_id: str
    value: float | None
    choice: int | None = None


class RewardRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    """A record holds one or several changes to a session's rewards. None leaves a field as it was."""

    session_id: str
    at: float
    # A new `reward` also replaces the earlier rewards by label.
    reward: float | None = None
    rewards: dict[str, float] | None = None
    turn_rewards: dict[int, float | None] | None = None
    group_id: str | None = None
    reason: str | None = None
    metrics: dict[str, float | str] | None = None
    # A status is set only if the reward changes how the session ended.
    status: Status | None = None
    cause: str | None = None
    # The replies' ratings, by turn number. None takes one back.
    ratings: dict[int, float | None] | None = None

    @property
    def scores(self) -> bool:
        """Say whether it gives any reward or rating."""
        parts = (self.rewards, self.turn_rewards, self.ratings)
        values = [self.reward, *(value for part in parts if part for value in part.values())]
        return any(value is not None for value in values)

    def then(self, later: "RewardRecord") -> "RewardRecord":
        replaces = later.reward is not None
        verdict = later if later.status else self
        return RewardRecord(
            self.session_id,
            later.at,
            later.reward if replaces else self.reward,
            later.rewards if replaces else _merged(self.rewards, later.rewards),
            _merged(self.turn_rewards, later.turn_rewards),
            self.group_id if later.group_id is None else later.group_id,
            later.reason if replaces or later.reason is not None else self.reason,
            _merged(self.metrics, later.metrics),
            verdict.status,
            verdict.cause,
            _merged(self.ratings, later.ratings),
        )


def _merged(earlier: dict[K, V] | None, later: dict[K, V] | None) -> dict[K, V] | None:
    return earlier | later if earlier and later else earlier or later


class SessionHandle(Struct, frozen=True):
    """A handle holds the address and key with which an agent acts in a session."""

    session_id: str
    api_key: str
    base_url: str


class ToForget(Struct, frozen=True, forbid_unknown_fields=True):
    """This is the body of `POST /forget`, which names either a user or a session."""

    user: str | None = None
    session_id: str | None = None


class Forgotten(Struct, frozen=True):
    # The number of sessions that were removed.
    sessions: int
    # The first release that learned from them, or from any that an earlier request for the same removed.
    first_release: str | None = None


class SessionSummary(Struct, frozen=True):
    session_id: str
    group_id: str | None
    status: Status | Literal["open"]
    cause: str | None
    # The outcome's reward plus the rewards and ratings of all turns.
    reward: float | None
    turns: int
    rows: int
    sampled_tokens: int
    # The length of all its rows together.
    total_tokens: int
    # The policy versions that sampled its tokens, oldest first. None is unknown.
    versions: list[str | None]
    # The labels that were given a reward, and that none of its rows has.
    unused_labels: list[str] = []
    # The turns with a tool call that was cut short or could not be parsed.
    malformed_turns: int = 0
    # The turns' rewards, by turn number.
    turn_rewards: dict[int, float] = {}
    # The chat requests that this process has had for it, also those that left no turn.
    calls: int = 0
    # The words of the error that the gateway gives as its cause. Only error bodies have a key `error`.
    cause_message: str | None = None
    # The turns that reached their limit of tokens.
    truncated_turns: int = 0
    # The replies' ratings, by turn number.
    ratings: dict[int, float] = {}


class Rendered(Struct, frozen=True):
    """Holds the length and digest of a full render's text, to recognise it without storing it."""

    length: int
    digest: bytes

    @classmethod
    def of(cls, text: str) -> "Rendered":
        return cls(len(text), xxhash.xxh3_128_digest(text.encode()))


class PackedMasks(Struct, frozen=True):
    """Holds the sampling masks of a turn's tokens, as little-endian arrays."""

    ids: bytes  # int32, each mask's after the one before
    sizes: bytes  # int32
    logprobs: bytes  # float32

    @classmethod
    def of(cls, masks: list[SamplingMask]) -> "PackedMasks":
        return cls(
            b"".join(packed("i", mask.ids) for mask in masks),
            packed("i", [len(mask.ids) for mask in masks]),
            packed("f", [mask.logprob for mask in masks]),
        )


def packed(kind: Literal["i", "f"], values: list[int] | list[float]) -> bytes:
    return struct.pack(f"<{len(values)}{kind}", *values)


class PackedExperts(TypedDict, total=False):
    experts: bytes
    narrow_experts: bytes


def packed_experts(parts: Sequence[np.ndarray]) -> PackedExperts:
    """Return the field of a turn that holds this routing in the narrowest type."""
    if not parts:
        return {}
    # A negative number, or one above 255, sets a bit beyond the lowest eight.
    if all(0 <= np.bitwise_or.reduce(part, None) <= 255 for part in parts):
        return {"narrow_experts": b"".join(part.astype(np.uint8, "C").data for part in parts)}
    return {"experts": b"".join(part.astype("<i2", "C").data for part in parts)}


class Turn(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A turn is one sampled reply, and holds only what it adds to its parent. Arrays are little-endian."""

    index: int
    parent: int | None
    # Only a turn with no parent has inputs. The others share their root's.
    inputs: TemplateInputs | None = field(default=None, name="setup")
    messages: list[Message]
    reply: Message
    label: str
    # int32. With `standalone` it is the whole prompt, else it follows the parent's tokens.
    prompt: bytes
    standalone: bool
    sampled: bytes  # int32
    logprobs: bytes  # float32
    alternatives: list[Alternatives] | None = None
    versions: list[VersionSpan]
    finish_reason: FinishReason
    stop_string: str | None = None
    sampling: str  # JSON
    logprob_mode: LogprobMode
    started_at: float
    seconds: float
    # The request's digest, by which a retry gets this turn again.
    request: bytes
    # The reply's ID, by which a later request can continue without sending the history.
    reply_id: str = ""
    rendered: Rendered | None = None
    # int16, for each position from the parent's last token up to this turn's last, which is not included.
    experts: bytes = b""
    # The images in `prompt`, by their positions in the whole sequence, and the settings that placed them.
    images: tuple[ImageSpan, ...] = ()
    processor: str | None = None  # JSON
    # A later choice of one call. Its inputs, messages and prompt are journaled with the first choice.
    shares_request: bool = False
    # How many characters of the reply's content, and of its reasoning, the request gave as a prefill.
    given: tuple[int, int] = (0, 0)
    masks: PackedMasks | None = None
    # uint8, in place of `experts` if every expert's number fits.
    narrow_experts: bytes = b""

    @classmethod
    def of_reply(cls, reply: Message) -> "Turn":
        """Return a turn that holds only a reply, with no request and no tokens."""
        return cls(
            index=0,
            parent=None,
            messages=[],
            reply=reply,
            label=SIDE_LABEL,
            prompt=b"",
            standalone=True,
            sampled=b"",
            logprobs=b"",
            versions=[],
            finish_reason="stop",
            sampling="{}",
            logprob_mode="raw",
            started_at=0,
            seconds=0,
            request=b"",
        )

    @property
    def routing(self) -> np.ndarray:
        """Return the routed experts as a flat array, which is empty if none were recorded."""
        if self.narrow_experts:
            return np.frombuffer(self.narrow_experts, np.uint8)
        return np.frombuffer(self.experts, "<i2")

    @property
    def sampled_count(self) -> int:
        return len(self.sampled) // 4

    @property
    def continuation(self) -> Message:
        """Return the reply as its client gets it, without the prefill."""
        content, reasoning = self.given
        if not (content or reasoning):
            return self.reply
        reply = self.reply
        return structs.replace(reply, content=reply.content[content:], reasoning=reply.reasoning[reasoning:])

    def ends_with(self, token_id: int) -> bool:
        return self.sampled.endswith(struct.pack("<i", token_id))


class _Event(Struct, frozen=True, tag=True):
    session_id: str


class Opened(_Event, frozen=True):
    # JSON, because metadata may hold numbers that MessagePack cannot.
    spec: bytes
    at: float
    # Whether the session was opened for a conversation whose key named no session.
    anonymous: bool


class Recorded(_Event, frozen=True):
    """Records the turns of one call, one for each choice."""

    turns: list[Turn]
    # The keyed hashes of the users that the call named.
    users: tuple[str, ...] = ()


class Delivery(_Event, frozen=True):
    """Records whether turns reached the agent. They count as delivered until this says otherwise."""

    turns: list[int]
    delivered: bool
    # Their request was sent again as a new call, so a retry must not be answered with them.
    superseded: bool = False


class CallError(_Event, frozen=True, tag="Setback"):
    """Records an error that the agent saw. It decides the status unless a later call succeeds."""

    status: Literal["excluded", "truncated"]
    cause: str
    at: float
    # The agent may have coped without the reply, so this error counts only if the agent then fails.
    only_if_failed: bool = False
    # No later call clears it.
    final: bool = False
    message: str | None = None
    # Only a call with this label clears it. Without a label, any call of the policy's does.
    label: str | None = None


class Rewarded(_Event, frozen=True):
    record: RewardRecord


class Sealed(_Event, frozen=True):
    outcome: bytes  # JSON
    status: Status
    cause: str | None
    at: float


Event = Opened | Recorded | Delivery | CallError | Rewarded | Sealed
