"""Starts SGLang for a run that has `--engine sglang`, and stops it afterwards."""

import asyncio
import ctypes
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import httpx

from rolltap.config import GatewayConfig
from rolltap.errors import SetupError, missing_extra
from rolltap.train_config import Local, TrainConfig
from rolltap.utils.adapters import base_model
from rolltap_trainers.local.placement import gpus_for_servers, visible_gpus
from rolltap_trainers.local.servers import sglang_flags

_PR_SET_PDEATHSIG = 1


def user_flags(config: GatewayConfig) -> list[str] | None:
    """Return the flags that follow `sglang` in --engine, or None if the engines are given by URL."""
    commands = [engine for engine in config.engine if engine.split()[:1] == ["sglang"]]
    if not commands:
        return None
    if len(config.engine) > 1 or config.engine_type != "sglang":
        raise SetupError(
            "--engine sglang starts the servers itself. Give no other --engine or --engine-type."
        )
    try:
        return shlex.split(commands[0])[1:]
    except ValueError as error:
        raise SetupError(f"Cannot read the flags in --engine: {error}.") from None


def program() -> str:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if executable := shutil.which("sglang", path=path):
        return executable
    raise missing_extra("sglang", "--engine sglang")


@asynccontextmanager
async def launched(
    config: TrainConfig[Local], lora_rank: int, flags: list[str], logs: Path
) -> AsyncIterator[GatewayConfig]:
    """Start the servers, and yield the gateway's config with their URLs and admin key."""
    server = config.driver.server
    placements, _ = gpus_for_servers(visible_gpus(), config.backend.gpus, flags)
    key = secrets.token_urlsafe()
    command = [program(), "serve", "--model-type", "llm", "--model-path", base_model(config.model)]
    command += ["--sleep-on-idle", *sglang_flags(lora_rank, config.model)]
    if server.max_context:
        command += ["--context-length", str(server.max_context)]

    with ExitStack() as stack:
        servers = []
        for number, gpus in enumerate(placements):
            port = _free_port()
            # SGLang reads this key from 1.0 on. Earlier releases would show any key in /server_info.
            variables = {"SGLANG_ADMIN_API_KEY": key, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
            log = logs / f"sglang-{number}.log"
            print(f"Starting SGLang. Its log: {log}", flush=True)
            address = ["--host", "127.0.0.1", "--port", str(port)]
            process = stack.enter_context(_running([*command, *flags, *address], variables, log))
            servers.append((process, f"http://127.0.0.1:{port}", log))
        for process, url, log in servers:
            await _until_ready(process, url, log)
        yield server.update(engine=tuple(url for _, url, _ in servers), engine_admin_key=key)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def _running(command: list[str], variables: dict[str, str], log: Path) -> Iterator["subprocess.Popen[bytes]"]:
    prctl = ctypes.CDLL(None).prctl
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            # Ctrl-C is for the run, which still needs the server while it stops.
            process_group=0,
            # If the run is killed, the server must not go on holding the GPU.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


async def _until_ready(process: "subprocess.Popen[bytes]", url: str, log: Path) -> None:
    """Wait until a server can generate. There is no time limit, since it may have a model to download."""
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                if (await http.get(f"{url}/health_generate")).is_success:
                    return
            await asyncio.sleep(0.5)
    text = await asyncio.to_thread(log.read_text, errors="replace")
    ending = "\n".join(text.splitlines()[-10:])
    raise SetupError(
        f"SGLang did not start. Its log, {log}, ends:\n{ending}\n"
        'Give it flags of its own like this: --engine "sglang --attention-backend triton"'
    )
