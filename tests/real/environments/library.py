"""An endless verifiers taskset with a shared tool server, which two trained roles play."""

import itertools

import verifiers.v1 as vf

__all__ = ["Duel", "Library"]


class Catalogue(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "catalogue"

    @vf.tool
    def look_up(self, key: str) -> str:
        """Look a key up."""
        return f"The {key} is 42."


class Question(vf.Task[vf.TaskData]):
    @vf.reward
    async def correct(self, trace):
        return float(trace.last_reply == "42")


class Library(vf.Taskset[Question, vf.TasksetConfig]):
    INFINITE = True

    def load(self):
        for number in itertools.count():
            yield Question(vf.TaskData(prompt=f"Question {number}"), self.config.task)

    @classmethod
    def toolsets(cls, config):
        return [Catalogue(vf.SharedToolsetConfig())]


class DuelConfig(vf.EnvConfig):
    first: vf.AgentConfig = vf.AgentConfig()
    second: vf.AgentConfig = vf.AgentConfig()


class Duel(vf.Env[DuelConfig]):
    async def run(self, task, agents):
        await agents.first.run(task)
        await agents.second.run(task)


if __name__ == "__main__":
    Catalogue.run()
