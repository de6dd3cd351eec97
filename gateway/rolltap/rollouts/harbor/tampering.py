"""Keeps what an agent left in its sandbox from reading the tests, or writing the reward, while they run."""

import re
from typing import Any, NamedTuple

from rolltap.errors import InfrastructureFailure

_LIST = """\
for path in /proc/[0-9]*; do printf 'pid:%s ' "${path#/proc/}"; done
[ ! -e /tests ] || echo has-tests
echo listed
"""
# Each pass stops the processes before it kills them, so that none starts another in between.
_KILL = """\
for pass in 1 2 3 4 5 6 7 8 9 10; do
  found=
  for path in /proc/[0-9]*; do
    pid=${{path#/proc/}}
    case " {spared} $$ " in *" $pid "*) continue ;; esac
    read -r stat 2>/dev/null <"$path/stat" || continue
    case ${{stat##*) }} in Z*) continue ;; esac
    kill -STOP "$pid" 2>/dev/null && found="$found $pid"
  done
  [ -n "$found" ] || break
  kill -KILL $found 2>/dev/null
  sleep 0.1
done
[ -z "$found" ] || exit
"""
_EMPTY = """\
{remove_tests}
[ ! -L /logs/verifier ] || rm /logs/verifier
mkdir -p /logs/verifier && find /logs/verifier -mindepth 1 -delete && echo cleared
"""


class Snapshot(NamedTuple):
    pids: frozenset[int]
    has_tests: bool


async def snapshot(environment: Any) -> Snapshot:
    output = await _as_root(environment, _LIST, "listed")
    return Snapshot(frozenset(map(int, re.findall(r"pid:(\d+)", output))), "has-tests" in output)


async def clear(environment: Any, before: Snapshot, *, kill: bool) -> None:
    """End the processes that are new since the snapshot, and delete what was put in the tests' way."""
    script = _KILL.format(spared=" ".join(map(str, before.pids))) if kill else ""
    script += _EMPTY.format(remove_tests="" if before.has_tests else "rm -rf /tests")
    await _as_root(environment, script, "cleared")


async def _as_root(environment: Any, script: str, proof: str) -> str:
    done = await environment.exec(script, cwd="/", user="root", timeout_sec=120)
    output = f"{done.stdout or ''}{done.stderr or ''}"
    if proof not in output:
        raise InfrastructureFailure(
            "sandbox_unavailable", f"Cannot prepare the sandbox for its tests: {output[-500:]}"
        )
    return output
