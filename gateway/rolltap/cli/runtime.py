"""Defines the command `rolltap runtime`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rolltap.errors import SetupError
from rolltap.utils.files import raise_file_limit


def _option(name: str, help: str, **details: Any) -> Any:
    # ROLLTAP_PORT and ROLLTAP_IDLE_TIMEOUT are the gateway's, which often runs from the same shell.
    variable = f"ROLLTAP_RUNTIME_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=help, **details)


def runtime(
    script: Annotated[
        Path | None, typer.Argument(metavar="APP.py", help="A script that calls app.run().")
    ] = None,
    image: Annotated[
        str | None, _option("image", "In place of a script, run each session in a container of this image.")
    ] = None,
    port: Annotated[
        int, _option("port", "The port to listen on; 0 takes a free one.", min=0, max=65535)
    ] = 8200,
    max_sessions: Annotated[
        int | None, _option("max-sessions", "Refuse new sessions while this many are running.", min=1)
    ] = None,
    idle_timeout: Annotated[
        float, _option("idle-timeout", "Idle seconds after which a session is stopped.")
    ] = 900,
    throttle_rate: Annotated[float, _option("throttle-rate", "The share of calls to throttle, 0 to 1.")] = 0,
    cold_start_fault_rate: Annotated[
        float, _option("cold-start-fault-rate", "The share of calls to a cold session that fail, 0 to 1.")
    ] = 0,
    seed: Annotated[int, _option("seed", "Seeds the faults.")] = 0,
) -> None:
    """Emulate Bedrock AgentCore on this machine, with a process or a container for each session."""
    import asyncio
    import signal

    from rolltap.agentcore.emulator.container import containers
    from rolltap.agentcore.emulator.data_plane import DataPlane
    from rolltap.agentcore.emulator.serve import listening, processes

    if script and not image:
        launch = processes(script)
    elif image and not script:
        launch = containers(image)
    else:
        raise SetupError("Give either a script that calls app.run(), or --image.")
    plane = DataPlane(
        launch,
        throttle_rate=throttle_rate,
        cold_start_fault_rate=cold_start_fault_rate,
        max_sessions=max_sessions,
        idle_timeout=idle_timeout,
        seed=seed,
    )

    async def serve() -> None:
        stopped = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
        async with listening(plane, port) as url:
            print(
                f"Running {script or image} as\n  {plane.arn}\nIn the shell that calls it:\n"
                f"  export AWS_ENDPOINT_URL_BEDROCK_AGENTCORE={url}\n"
                "  export AWS_ACCESS_KEY_ID=dummy AWS_SECRET_ACCESS_KEY=dummy",
                flush=True,
            )
            await stopped.wait()

    raise_file_limit()
    asyncio.run(serve())
