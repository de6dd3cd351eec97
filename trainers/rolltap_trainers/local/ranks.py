"""Runs the policy on one process for each GPU. Rank 0 is a thread of this process."""

import asyncio
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist

from rolltap.errors import SetupError
from rolltap.train_config import Local, TrainConfig
from rolltap_trainers.local.policy import Policy

T = TypeVar("T")

_WATCH_SECONDS = 0.2
# After a failure, this is how long the other ranks get to answer, and rank 0 to leave its work.
_GRACE_SECONDS = 5.0
_OUT_OF_MEMORY = (
    "The update ran out of memory. Lower --max-length or --micro-batch-tokens, or pass "
    "--gradient-checkpointing. A new --max-length starts a new run, and the others resume this one."
)


class Ranks:
    first: Policy

    def __init__(self, config: TrainConfig[Local]) -> None:
        self._config = config
        self._thread = ThreadPoolExecutor(1, "rolltap-learner")
        self._others: list[tuple[BaseProcess, Connection]] = []
        self._stack = ExitStack()
        # The ranks meet in this folder, and one that fails leaves its error there.
        self._folder = Path()
        # Whether the other ranks may still be at the last call, which they are if rank 0 did not finish it.
        self._is_unanswered = False
        # Once a rank has ended, this says why.
        self._failure: str | None = None

    async def start(self) -> None:
        await self._on_thread(self._start)

    async def call(self, method: Callable[..., T], *arguments: object) -> list[T]:
        """Run a method of `Policy` on every rank, and return each rank's result."""

        def call() -> list[T]:
            if self._is_unanswered:
                self._discard_answers()
            self._is_unanswered = bool(self._others)
            for _, connection in self._others:
                connection.send((method, arguments))
            results = [method(self.first, *arguments), *(connection.recv() for _, connection in self._others)]
            self._is_unanswered = False
            return results

        return await self._on_thread(call)

    async def aclose(self) -> None:
        for process, _ in self._others:
            process.kill()
        if self._is_unanswered and (group := dist.group.WORLD) is not None:
            # NCCL would wait ten minutes for a rank that is gone.
            await asyncio.to_thread(group.abort)
        closing = asyncio.get_running_loop().run_in_executor(self._thread, self._stack.close)
        # Nothing frees a rank 0 that is still waiting for the others to join.
        await asyncio.wait([closing], timeout=_GRACE_SECONDS if self._is_unanswered else None)
        self._thread.shutdown(wait=False)
        if closing.done():
            closing.result()

    def _start(self) -> None:
        if self._config.backend.gpus > 1:
            self._is_unanswered = True
            self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            context = multiprocessing.get_context("spawn")
            for rank in range(1, self._config.backend.gpus):
                ours, theirs = context.Pipe()
                process = context.Process(
                    target=_serve, args=(self._config, rank, self._folder, theirs), daemon=True
                )
                with theirs:
                    process.start()
                self._stack.callback(process.join)
                self._others.append((process, self._stack.enter_context(ours)))
            # The rendezvous would wait half an hour for a process that did not start.
            for _, connection in self._others:
                connection.recv()
            _join(self._config, 0, self._folder)
            self._stack.callback(dist.destroy_process_group)
        self.first = Policy(self._config)
        self._is_unanswered = False

    def _discard_answers(self) -> None:
        """Drop the answers to a call that failed on rank 0. A rank with none is waiting in a collective."""
        for _, connection in self._others:
            if not connection.poll(_GRACE_SECONDS):
                self._fail(
                    "The other GPUs are still in the work that failed. The same command resumes the run."
                )
            connection.recv()

    async def _on_thread(self, work: Callable[[], T]) -> T:
        """Do rank 0's work, and give up on it as soon as another rank ends."""
        if self._failure:
            raise SetupError(self._failure)
        running = asyncio.get_running_loop().run_in_executor(self._thread, work)
        try:
            while not (await asyncio.wait([running], timeout=_WATCH_SECONDS))[0]:
                self._check_others()
            return running.result()
        except torch.OutOfMemoryError:
            raise SetupError(_OUT_OF_MEMORY) from None
        except (EOFError, OSError, RuntimeError):
            # A rank's connections close a little before its process has ended.
            if sentinels := [process.sentinel for process, _ in self._others]:
                await asyncio.to_thread(wait, sentinels, _GRACE_SECONDS)
            self._check_others()
            raise
        finally:
            running.cancel()

    def _check_others(self) -> None:
        for rank, (process, _) in enumerate(self._others, 1):
            if wait([process.sentinel], 0):
                process.join()
                if (error := _error_file(self._folder, rank)).exists():
                    self._fail(error.read_text(encoding="utf-8"))
                self._fail(
                    f"The process of GPU {rank} ended with status {process.exitcode}. "
                    "The same command resumes the run."
                )

    def _fail(self, message: str) -> NoReturn:
        self._failure = message
        raise SetupError(message) from None


def _error_file(folder: Path, rank: int) -> Path:
    return folder / f"error-{rank}"


def _join(config: TrainConfig[Local], rank: int, folder: Path) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
    elif sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(
        backend, init_method=f"file://{folder}/rendezvous", rank=rank, world_size=config.backend.gpus
    )


def _serve(config: TrainConfig[Local], rank: int, folder: Path, connection: Connection) -> None:
    # Rank 0 handles signals, and needs every rank to save a checkpoint. A closed connection ends this one.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    connection.send(None)
    _join(config, rank, folder)
    try:
        policy = Policy(config, rank)
        while True:
            method, arguments = connection.recv()
            connection.send(method(policy, *arguments))
    except EOFError:
        return
    except (SetupError, torch.OutOfMemoryError) as error:
        message = str(error) if isinstance(error, SetupError) else _OUT_OF_MEMORY
        _error_file(folder, rank).write_text(message, encoding="utf-8")
        # An orderly exit could wait for collectives that will never finish.
        os._exit(1)
