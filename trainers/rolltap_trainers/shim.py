"""Runs rollouts for the trainers that own the loop and ask for them one by one: slime, verl and SkyRL."""

import asyncio
import hashlib
import json
import logging
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from rolltap.agentcore.client import is_remote
from rolltap.config import DriverConfig, GatewayConfig
from rolltap.engines.base import Engine
from rolltap.errors import SetupError
from rolltap.rewards.grading import BY_TASK
from rolltap.rollouts.attempts import Attempt, RolloutSummary
from rolltap.rollouts.progress import RECENT_ROLLOUTS, Exclusions
from rolltap.rollouts.runner import Runner
from rolltap.sampling import ON_POLICY, Sampling
from rolltap.sessions.records import MAIN_LABEL, untrained_labels
from rolltap.store.runs import new_run_id
from rolltap.tasks.environments import environment_of
from rolltap.tasks.task import Task, TaskSet
from rolltap.utils.http import is_loopback_url
from rolltap.utils.json import Json
from rolltap_trainers.groups import Rollout, rollouts_of
from rolltap_trainers.rows import Row, with_images
from rolltap_trainers.selection import Objective, mixes_ratings, weigh

logger = logging.getLogger("rolltap")

T = TypeVar("T")

# This impossible value replaces a logprob that was recorded under a grammar or a logit bias.
# The loss uses the trainer's logprob for such a token.
CONSTRAINED = 1.0
_USE_ROLLTAP_TRAIN = "use `rolltap train` with --backend local or tinker"
# These map SGLang's names for sampling parameters to the gateway's.
_RENAMED_PARAMETERS = {"max_new_tokens": "max_tokens", "sampling_seed": "seed"}
# These parameters shape the text that an engine returns, which the gateway does not read.
_IGNORED_PARAMETERS = frozenset(
    {
        "logprobs",
        "skip_special_tokens",
        "no_stop_trim",
        "spaces_between_special_tokens",
        "include_stop_str_in_output",
    }
)


@dataclass(frozen=True)
class RolloutResult:
    """A finished rollout, and the rows that a trainer gets from it."""

    rollout: RolloutSummary
    # The rows that have tokens to train, with the main row first. An excluded rollout has no rows.
    rows: list[Row]
    # The number of rows that `max_length` shortened or left with nothing to train.
    cut: int

    def one_reward(self, trainer: str) -> float:
        """Return the reward that all the rows share, for a trainer that takes one for each rollout."""
        rewards = {row.reward for row in self.rows} or {self.rollout.reward}
        if len(rewards) > 1:
            raise SetupError(
                f"{trainer} takes one reward for a rollout, and this agent's labels have several. "
                "Give them the same, or name the others in `skip_labels`."
            )
        return rewards.pop() or 0.0

    def rows_or_placeholder(self) -> list[Row]:
        """Return the rows, or a masked placeholder if there are none. Trainers need a row for a reward."""
        rollout = self.rollout
        return self.rows or [
            replace(Row.placeholder(rollout.session_id, rollout.reward), status=rollout.status)
        ]


class TrainerRow(NamedTuple):
    """The fields of a row that slime or verl still has when it computes advantages."""

    session_id: str
    group_id: str
    reward: float
    trained_tokens: int
    status: str = "completed"
    label: str = MAIN_LABEL


def rollouts_from(trainer_rows: Iterable[TrainerRow]) -> list[Rollout]:
    """Rebuild rollouts from a trainer's rows. Each row's `index` is its position in the input."""
    rollouts: dict[str, Rollout] = {}
    for index, (session_id, group_id, reward, trained_tokens, status, label) in enumerate(trainer_rows):
        rollout = rollouts.setdefault(session_id, Rollout(session_id, [], status, group_id))
        rollout.rows.append(
            replace(Row.placeholder(session_id, reward, trained_tokens), label=label, index=index)
        )
    return list(rollouts.values())


class Shim:
    """Hosts a `Runner` on a background event loop, so that a trainer can call it from any loop or thread."""

    def __init__(
        self,
        config: DriverConfig,
        model: str,
        engine: str | Engine,
        node_address: Callable[[], str],
        **settings: Any,
    ) -> None:
        """Start the event loop. The runner starts with the first rollout.

        Args:
            node_address: Returns this machine's address, on which the gateway listens for a remote agent.
            settings: The gateway's settings that follow from the trainer's configuration.
        """
        agent = config.agent or ""
        is_on_another_machine = is_remote(agent) and not is_loopback_url(agent)
        if is_on_another_machine and config.server.host == GatewayConfig.host and not config.advertise_url:
            settings["host"] = node_address()
        self.config = config.update(model=model, **settings)
        self._engine = engine
        # This objective only chooses and cuts a rollout's rows. Advantages wait for the trainer's batch.
        self._objective = Objective(
            "reinforce",
            keep_uniform=True,
            untrained_labels=untrained_labels(config.skip_labels, config.train_labels),
            max_length=config.max_length,
            splits=None,
        )
        self._exclusions = Exclusions(config.max_excluded)
        self._runner: asyncio.Task[Runner] | None = None
        self._plays_episodes = False
        # A trainer that resumes reuses group numbers, so each start puts its own ID in front of them.
        self._start_id = new_run_id("train")
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rolltap-driver", daemon=True)
        self._thread.start()

    async def run_rollout(
        self,
        task: Task,
        group: object,
        index: int,
        *,
        training: bool,
        step: int | None,
        sampling: Mapping[str, Any],
    ) -> RolloutResult:
        """Run one rollout. Cancelling it stops the agent."""
        run_id = self.config.run_id or self._start_id
        split = "train" if training else "validation"
        group_id = f"{self._start_id}/{split}/{group}"
        attempt = Attempt(task, run_id, group_id, index, split, step, _overrides(sampling), training)
        return await on_loop(self._loop, self._run_rollout(attempt))

    def close(self) -> None:
        """Stop the runner, which publishes the last shards, and then the event loop."""
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _run_rollout(self, attempt: Attempt) -> RolloutResult:
        is_episode = environment_of(attempt.task.fields) is not None
        if self._runner is None:
            self._plays_episodes = is_episode
            tasks = TaskSet("tasks", attempt.split, [attempt.task], BY_TASK)
            self._runner = asyncio.create_task(Runner.start(self.config, tasks, self._engine))
        if is_episode != self._plays_episodes:
            raise SetupError(
                "In this trainer, either all tasks belong to environments or none does. "
                f"Run them separately, or {_USE_ROLLTAP_TRAIN}."
            )
        runner = await asyncio.shield(self._runner)
        if runner.scoring.by_group:
            raise SetupError(
                f"This trainer scores rollouts one by one. Choose another evaluator, or {_USE_ROLLTAP_TRAIN}."
            )
        rollout, table = await runner.rollout(attempt)
        # Rollouts arrive one by one, and the share of exclusions among the first few would mean little.
        self._exclusions.add([rollout], RECENT_ROLLOUTS)
        if not rollout.is_scored:
            logger.warning(
                "Rollout %s is excluded: %s. %s", rollout.session_id, rollout.cause, rollout.error or ""
            )
            return RolloutResult(rollout, [], 0)
        rollouts = rollouts_of(table)
        rows = weigh(rollouts, self._objective)
        trained_rows = [row for row in rows if not row.skip_reason]
        has_turn_rewards = any(row.has_turn_rewards for row in trained_rows)
        if has_turn_rewards and is_episode:
            # These trainers take one reward, which is the episode's return.
            trained_rows = [replace(row, reward=rollout.reward) for row in trained_rows]
        elif has_turn_rewards:
            raise SetupError(
                f"This trainer takes no rewards for turns. Give their sum, or {_USE_ROLLTAP_TRAIN}."
            )
        if any(mixes_ratings(recorded.rows) for recorded in rollouts):
            raise SetupError(
                "This trainer takes no ratings of single replies. Post the reward to the session's ID, "
                f"or {_USE_ROLLTAP_TRAIN}."
            )
        if cut := sum(row.is_cut for row in rows):
            logger.warning("Rollout %s has %d rows cut to max_length.", rollout.session_id, cut)
        return RolloutResult(rollout, await with_images(trained_rows, runner.gateway), cut)

    async def _close(self) -> None:
        if self._runner is not None:
            [runner] = await asyncio.gather(self._runner, return_exceptions=True)
            if isinstance(runner, Runner):
                await runner.aclose()


async def on_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on another thread's event loop, and wait for its result."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


def task_of(payload: object, prompt: object, answer: object, name: object = None) -> Task:
    """Make a task from a data set's row: from its `payload`, or else from its prompt and its answer."""
    if payload is None:
        payload = {"prompt" if isinstance(prompt, str) else "messages": prompt}
        payload |= {} if answer is None else {"answer": answer}
    try:
        text = (
            payload if isinstance(payload, str) else json.dumps(payload, default=lambda value: value.tolist())
        )
        fields = msgspec.json.decode(text, type=Json)
    except (msgspec.DecodeError, AttributeError) as error:
        raise SetupError(
            f"A row's `payload` must be a JSON object, unlike {payload!r:.80} ({error})."
        ) from None
    task_id = hashlib.sha256(text.encode()).hexdigest()[:12] if name is None else str(name)
    return Task(task_id, fields, f"The task {text:.80}")


def masked_routing(layers: int, top_k: int) -> NDArray[np.int16]:
    """Return the expert routing for a placeholder row, which has one position.

    The experts are distinct, because trainers refuse a token that goes to the same expert twice.
    """
    return np.tile(np.arange(top_k, dtype=np.int16), (1, layers, 1))


def expert_array(row: Row, layers: int, top_k: int) -> NDArray[np.int16]:
    """Return a row's expert routing, in the shape (positions, layers, top-k)."""
    if not row.trained_tokens:
        return masked_routing(layers, top_k)
    if row.experts is None:
        raise SetupError("These rows have no expert routing. Start the gateway with --routed-experts.")
    if row.experts.shape[1] != layers * top_k:
        raise SetupError(
            f"The engine reports {row.experts.shape[1]} experts a token, and the trainer has {layers} layers "
            f"of {top_k}. Check that both run the same model."
        )
    return row.experts.reshape(-1, layers, top_k)


def _overrides(sampling: Mapping[str, Any]) -> Json:
    """Translate a trainer's sampling parameters into the gateway's, which override the agent's."""
    parameters = {
        _RENAMED_PARAMETERS.get(name, name): value
        for name, value in sampling.items()
        if value not in (None, []) and name not in _IGNORED_PARAMETERS
    }
    # Every reply has at least its stop token, so such a minimum is always met.
    if parameters.get("min_tokens") in (0, 1):
        del parameters["min_tokens"]
    if unknown := parameters.keys() - set(Sampling.__struct_fields__):
        raise SetupError(
            f"The gateway cannot honour the sampling parameter `{min(unknown)}`. Leave it unset."
        )
    return ON_POLICY | parameters
