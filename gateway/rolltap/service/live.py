"""A session that is open in this process, with the calls that are running in it."""

import asyncio

from rolltap.errors import BudgetSpent
from rolltap.service.calls import Call
from rolltap.sessions.records import Opened
from rolltap.sessions.session import Node, Session


class LiveSession(Session):
    def __init__(self, opened: Opened) -> None:
        super().__init__(opened)
        self.calls: list[Call] = []
        # False while a session that a key has opened on first use has nothing to record yet.
        self.journaled = True
        self.last_active = 0.0
        # What went out in streams that were then dropped. It is in no turn, but it counts as spent.
        self._forfeited_turns = self._forfeited_tokens = 0

    def forfeit(self, call: Call) -> None:
        self._forfeited_turns += call.reserved_turns
        self._forfeited_tokens += call.streamed_tokens

    def replayable(self, request: bytes) -> list[Node]:
        """The turns of the latest call with this request, unless the agent has gone on from them."""
        nodes = self.answers.get(request, [])
        return [] if any(node.continuations for node in nodes) else nodes

    async def reserve(self, call: Call, choices: int, max_tokens: int) -> int:
        """Set aside part of the budgets for a call, and return how many tokens each choice may sample."""
        turn_budget, token_budget = self.spec.turn_budget, self.spec.token_budget
        while True:
            holders = [other for other in self.calls if other.reserved_turns and not other.turns]
            turns = len(self.nodes) + self._forfeited_turns + sum(other.reserved_turns for other in holders)
            tokens = (
                self.sampled_tokens + self._forfeited_tokens + sum(other.reserved_tokens for other in holders)
            )
            turns_fit = turn_budget is None or turns + choices <= turn_budget
            allowed = (
                max_tokens if token_budget is None else min(max_tokens, (token_budget - tokens) // choices)
            )
            # What running calls hold may yet come back, so only an idle session's budget is final.
            if turns_fit and (allowed == max_tokens or (allowed > 0 and not holders)):
                call.reserved_turns, call.reserved_tokens = choices, choices * allowed
                return allowed
            if not holders:
                spent = f"{token_budget} sampled tokens" if turns_fit else f"{turn_budget} turns"
                raise BudgetSpent(f"Session {self.id!r} has spent its budget of {spent}. End the rollout.")
            await asyncio.wait([other.task for other in holders if other.task], return_when="FIRST_COMPLETED")
