"""This process loads a verifiers environment once, and forks to play each episode.

It has none of the user's variables, since verifiers hands its own to the programs that it starts. An episode
has a process to itself, so that one that hangs or crashes its reward function takes no other with it.
"""

import asyncio
import logging
import os
import select
import signal
import socket
import socketserver
import sys
import threading
from contextlib import AsyncExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

import msgspec

from rolltap.errors import SetupError
from rolltap.rollouts.agents.verifiers.episode import play, policy_roles
from rolltap.rollouts.agents.verifiers.messages import EPISODE_VARIABLE, Event, Order, Start, encode
from rolltap.tasks.verifiers import as_setup_error, resolve_config

_ORPHAN_SECONDS = 30


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    # The driver limits the episodes.
    max_children = request_queue_size = 1 << 16
    block_on_close = False
    timeout = 0

    env: Any
    roles: list[str]
    shared_tools: dict[str, Any]


class _Episode(socketserver.StreamRequestHandler):
    server: _Server

    def handle(self) -> None:
        from verifiers.v1.runtimes import base

        self.server.socket.close()
        # The worker's own runtimes must outlive this episode.
        base._LIVE.clear()
        self._send(Event("forked", pid=os.getpid()))
        order = msgspec.json.decode(self.rfile.readline(), type=Order)
        os.environ[EPISODE_VARIABLE] = order.id
        threading.Thread(target=self._end_with_driver, daemon=True).start()
        server = self.server
        try:
            with suppress(KeyboardInterrupt):
                self._send(
                    asyncio.run(play(server.env, server.roles, server.shared_tools, order, self._send))
                )
        finally:
            base.cleanup_at_exit()

    def _send(self, event: Event) -> None:
        with suppress(OSError):
            self.wfile.write(encode(event))

    def _end_with_driver(self) -> None:
        """Interrupt the episode when the driver hangs up, even if the driver was killed."""
        with suppress(OSError):
            self.connection.recv(1, socket.MSG_PEEK)
        # asyncio takes the first interrupt as a cancellation, and raises the second inside code that blocks.
        for seconds in (2, _ORPHAN_SECONDS):
            os.kill(os.getpid(), signal.SIGINT)
            threading.Event().wait(seconds)
        os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    # The environment's own output must not mix with the messages.
    events = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    start = msgspec.json.decode(sys.stdin.buffer.readline(), type=Start)
    os.environ.update(start.secrets)
    # This loop holds the shared tools. It stands still while episodes are forked, and each makes its own.
    loop = asyncio.new_event_loop()
    stack = AsyncExitStack()
    try:
        with _Server(start.socket, _Episode) as server:
            with as_setup_error("The verifiers environment does not start"):
                loop.run_until_complete(_prepare(server, start, stack))
            with events:
                events.write(encode(Event("ready")))
            while sys.stdin not in select.select([server, sys.stdin], [], [], 1)[0]:
                server.handle_request()
                server.collect_children()
    except SetupError as error:
        events.write(encode(Event("setup", str(error))))
    finally:
        loop.run_until_complete(stack.aclose())


async def _prepare(server: _Server, start: Start, stack: AsyncExitStack) -> None:
    from verifiers.v1.runtimes import provision_runtime
    from verifiers.v1.utils.loaders import load_environment, load_harness

    # Each error is reported with its episode.
    logging.getLogger("verifiers").setLevel(logging.CRITICAL)
    _run_chat_program_here(Path(start.socket).parent)
    config = resolve_config(start.settings)
    server.env = env = load_environment(config)
    server.roles = await policy_roles(env)
    for role, harness in config.agent_harnesses().items():
        if (runtime := getattr(config, role).runtime).type == "subprocess":
            async with provision_runtime(runtime) as machine:
                await load_harness(harness).setup(machine)
    server.shared_tools = await stack.enter_async_context(env.shared_tools())
    env.shared_tools = lambda: nullcontext(server.shared_tools)


def _run_chat_program_here(folder: Path) -> None:
    """Run verifiers' own chat loop on this Python, which has all that it imports.

    verifiers would install those packages again with uv, which needs the network at every start.
    """
    from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
    from verifiers.v1.runtimes import SubprocessRuntime

    program = folder / "chat_program.py"
    program.write_text(CHAT_PROGRAM_SOURCE)
    prepare = SubprocessRuntime.prepare_uv_script

    async def prepare_script(runtime: Any, script: Any, *arguments: Any, **options: Any) -> Any:
        if script == CHAT_PROGRAM_SOURCE:
            return [sys.executable, "-E", str(program)]
        return await prepare(runtime, script, *arguments, **options)

    SubprocessRuntime.prepare_uv_script = prepare_script


if __name__ == "__main__":
    main()
