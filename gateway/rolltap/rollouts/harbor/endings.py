"""Runs a trial, and turns how it ended into the rollout's result or failure."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from rolltap.agentcore.sandbox import UNAVAILABLE
from rolltap.errors import AgentFailure, InfrastructureFailure, RewardError, RolloutFailure, SetupError
from rolltap.rollouts.harbor.blame import Blame
from rolltap.rollouts.harbor.phases import AgentPhase
from rolltap.sessions.records import EVALUATOR_TIMEOUT
from rolltap.utils.interrupts import interrupted
from rolltap.utils.json import Json
from rolltap.utils.plugins import describe

_NO_REWARD = {
    "VerifierTimeoutError": EVALUATOR_TIMEOUT,
    "RewardFileNotFoundError": RewardError.code,
    "RewardFileEmptyError": RewardError.code,
    "VerifierOutputParseError": RewardError.code,
}
# With these, what an agent returns would replace the tests' verdict.
_VERDICT_FIELDS = ("reward", "rewards", "status", "cause")


async def run_to_result(trial: Any, phase: AgentPhase, blame: Blame, *, has_evaluator: bool) -> Json:
    """Return what the agent returned, with the tests' reward, or raise the rollout's failure."""
    _note_verifier_outages(trial, phase)
    try:
        ended = await trial.run()
    except Exception as error:  # noqa: BLE001 - the boundary with Harbor, whose own recovery has failed.
        _check_not_cut_short(phase)
        raise await blame.of(describe(error), running=False) from None
    _check_not_cut_short(phase)
    # An error after the tests, such as in stopping the sandbox, does not change their reward.
    parts = [*(ended.step_results or []), *([] if ended.verifier_result else [ended])]
    if problem := next(filter(None, (part.exception_info for part in parts)), None):
        raise await _failure(problem, blame)
    rewards = ended.verifier_result.rewards if ended.verifier_result else None
    result = _scored(phase.result, dict(rewards or {}), has_evaluator)
    if phase.failure:
        failure = AgentFailure(phase.failure.code, str(phase.failure))
        failure.result = result
        raise failure
    return result


def _check_not_cut_short(phase: AgentPhase) -> None:
    if interrupted.is_set():
        # Ctrl-C has reached Harbor's commands too, so the tests may have been cut short.
        raise InfrastructureFailure("interrupted", "The run was stopped.")
    if phase.fatal:
        raise phase.fatal


def _note_verifier_outages(trial: Any, phase: AgentPhase) -> None:
    """Count it as an outage if the tests' own sandbox does not start, since no agent has touched it."""
    open_verifier = trial._separate_verifier_env

    @asynccontextmanager
    async def opened(*arguments: Any, **options: Any) -> AsyncIterator[Any]:
        async with AsyncExitStack() as stack:
            try:
                environment = await stack.enter_async_context(open_verifier(*arguments, **options))
            except Exception as error:
                message = f"The tests' sandbox did not start: {str(error)[-1500:]}"
                phase.fatal = InfrastructureFailure(UNAVAILABLE, message)
                raise
            yield environment

    trial._separate_verifier_env = opened


async def _failure(problem: Any, blame: Blame) -> RolloutFailure | SetupError:
    kind = problem.exception_type
    message = f"{kind}: {problem.exception_message[-1500:]}"
    if kind in _NO_REWARD:
        return await blame.outage(message, running=False) or RewardError(message, _NO_REWARD[kind])
    failure = await blame.of(message, running=False)
    is_set_up = kind == SetupError.__name__ and not isinstance(failure, AgentFailure)
    return SetupError(problem.exception_message) if is_set_up else failure


def _scored(returned: object, rewards: Json, has_evaluator: bool) -> Json:
    fields = returned if isinstance(returned, Mapping) else {"answer": returned}
    result = {name: value for name, value in fields.items() if name not in _VERDICT_FIELDS}
    if "reward" in rewards or len(rewards) == 1:
        result["reward"] = rewards.pop("reward" if "reward" in rewards else next(iter(rewards)))
    elif not (has_evaluator and rewards):
        raise RewardError(
            f"The tests gave {sorted(rewards)}, and no `reward`. Combine them with --evaluator."
        )
    if rewards:
        metrics = result.get("metrics")
        result["metrics"] = {**(metrics if isinstance(metrics, Mapping) else {}), **rewards}
    return result
