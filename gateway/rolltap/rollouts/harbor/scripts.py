"""Runs Rolltap's own scripts as root in a task's sandbox."""

import shlex
from typing import Any

from rolltap.errors import RolltapError
from rolltap.utils.plugins import describe

_PROOF = "rolltap-script-ended"


class SandboxBroken(RolltapError):
    """A sandbox did not do as it was asked. `Blame` decides whose failure that is."""


async def run_script(environment: Any, script: str, *, seconds: int = 120, **variables: str) -> str:
    """Return what a bash script printed. It reports a failure by exiting before its end."""
    assignments = "".join(f"{name}={shlex.quote(value)}\n" for name, value in variables.items())
    try:
        # It does not run in the working directory, which the agent may have removed.
        done = await environment.exec(
            f"{assignments}{script}\necho {_PROOF}", cwd="/", user="root", timeout_sec=seconds
        )
    except Exception as error:  # noqa: BLE001 - the request's boundary: providers raise many kinds.
        raise SandboxBroken(describe(error)) from None
    output = f"{done.stdout or ''}{done.stderr or ''}"
    if _PROOF not in output.split():
        raise SandboxBroken(f"A command ended with status {done.return_code}: {output[-500:]}")
    return output
