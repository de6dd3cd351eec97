"""A verifiers taskset whose reward runs what the model has left on its machine."""

import verifiers.v1 as vf

__all__ = ["Workshop"]


class Job(vf.Task[vf.TaskData]):
    @vf.reward
    async def works(self, runtime):
        return float((await runtime.run(["sh", "script.sh"], {})).stdout.strip() == "42")


class Workshop(vf.Taskset[Job, vf.TasksetConfig]):
    def load(self):
        yield Job(vf.TaskData(prompt="Write script.sh."), self.config.task)
