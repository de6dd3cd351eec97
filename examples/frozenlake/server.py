"""Serves Gymnasium's FrozenLake with OpenEnv. Each seed gives a lake that can be crossed."""

import sys
from typing import Literal

import gymnasium
import uvicorn
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

DIRECTIONS = ["left", "down", "right", "up"]
RULES = (
    "You are P, on a frozen lake. Reach the goal G. A dot is safe ice, and H is a hole that ends the game. "
    "Call the tool to move one square at a time."
)


class Move(Action):
    """Move one square."""

    direction: Literal["left", "down", "right", "up"]


class View(Observation):
    text: str


class FrozenLake(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, size=4):
        self.lake = generate_random_map(size, seed=seed)
        self.moves, self.max_moves = 0, 3 * size
        self.game = gymnasium.make("FrozenLake-v1", desc=self.lake, is_slippery=False).unwrapped
        position, _ = self.game.reset(seed=seed)
        return View(text=f"{RULES}\n\n{self.draw(position)}")

    def step(self, action, timeout_s=None):
        position, reward, has_ended, _, _ = self.game.step(DIRECTIONS.index(action.direction))
        self.moves += 1
        return View(text=self.draw(position), reward=reward, done=has_ended or self.moves == self.max_moves)

    @property
    def state(self):
        return State(step_count=self.moves)

    def draw(self, position):
        squares = [square if square in "HG" else "." for row in self.lake for square in row]
        squares[position] = "P"
        size = len(self.lake)
        rows = [" ".join(squares[start : start + size]) for start in range(0, len(squares), size)]
        return "\n".join([*rows, f"Moves left: {self.max_moves - self.moves}"])


if __name__ == "__main__":
    app = create_fastapi_app(FrozenLake, Move, View, max_concurrent_envs=64)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8000, log_level="warning")
