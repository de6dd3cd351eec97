"""A small verifiers taskset, whose reward function breaks in the way that a reply names."""

import os
import threading

import verifiers.v1 as vf

import rolltap

__all__ = ["Riddles"]


class RiddleData(vf.TaskData):
    answer: str


class RiddleConfig(vf.TaskConfig):
    judge_url: str | None = None
    default_judge: bool = False


class Riddle(vf.Task[RiddleData, vf.State, RiddleConfig]):
    @vf.reward
    async def correct(self, trace):
        reply = trace.last_reply
        if self.config.default_judge:
            await vf.Judge().complete(reply)
        if self.config.judge_url:
            await vf.Judge(vf.JudgeConfig(base_url=self.config.judge_url, api_key_var="NONE")).complete(reply)
        if reply == "ponder":
            threading.Event().wait(600)
        if reply == "!exit":
            os._exit(0)
        if reply == "!outage":
            raise ConnectionError("503 Service Unavailable: rolltap.Unavailable, APIConnectionError")
        if reply == "while the database is down":
            raise rolltap.Unavailable("The database is down.")
        if reply == "NaN":
            return float(reply)
        return 1 if int(reply) == int(self.data.answer) else -1


class RiddlesConfig(vf.TasksetConfig):
    count: int = 1
    task: RiddleConfig = RiddleConfig()


class Riddles(vf.Taskset[Riddle, RiddlesConfig]):
    def load(self):
        for number in range(self.config.count):
            yield Riddle(RiddleData(prompt=f"Riddle {number}", answer="42"), self.config.task)
