"""The `code` grader: it runs a Python program's tests in a fresh sandbox."""

import ast
import asyncio
import json
import os
import re
import secrets
import warnings
from typing import Protocol

from rolltap.agentcore.sandbox import CommandResult, SandboxClient
from rolltap.rewards.scoring_pool import CannotGrade
from rolltap.tasks.fields import BadField, find, find_text
from rolltap.utils.json import Json

TIMEOUT = 20.0
_STARTED = "tests started"

# An exit code proves nothing, since the solution can exit with 0. The proof is a token, which is off the disk
# before the solution starts and is written only after the last test. What the solution prints goes nowhere,
# so that it cannot push the token past a limit on output.
_RUNNER = f"""
import json, os, sys, types

def main():
    with open("job.json", encoding="utf-8") as file:
        job = json.load(file)
    os.remove("job.json")
    report, write, leave, run = os.dup(1), os.write, os._exit, exec
    tests = compile(job["tests"], "tests.py", "exec")
    write(report, b"{_STARTED}\\n")
    void = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(void, descriptor)
    module = sys.modules["solution"] = types.ModuleType("solution")
    for source in job["sources"]:
        run(compile(source, "solution.py", "exec"), vars(module))
    module.__name__ = "__main__"
    run(tests, vars(module))
    write(report, job["token"].encode())
    leave(0)

main()
"""


class RunCommand(Protocol):
    """Runs `argv` in a fresh, isolated sandbox, in a folder that holds `files`."""

    async def __call__(
        self,
        argv: list[str],
        *,
        files: dict[str, str],
        timeout: float,  # noqa: ASYNC109 - the sandbox enforces it, and reports it as a result.
    ) -> CommandResult: ...


class Program:
    def __init__(self, task: Json, sandbox: RunCommand) -> None:
        self.sandbox = sandbox
        self.preamble = find_text(task, ("preamble",)) or ""
        self.entry_point = find_text(task, ("entry_point",))
        tests = find(task, ("tests", "test", "test_list"))
        lines = tests if isinstance(tests, list) else [tests]
        if not all(isinstance(line, str) for line in lines):
            raise BadField("it has no tests. Put Python `assert` statements in `tests`.")
        self.tests = _runnable("\n".join(lines), self.entry_point)

    async def score(self, reply: str) -> float:
        code = self._code(reply)
        if not code.strip():
            return 0.0
        # Indented code is the body of the function that the preamble ends with.
        is_body = code.lstrip("\n").startswith((" ", "\t"))
        sources = [f"{self.preamble}\n{code}"] if is_body else [self.preamble, code]
        token = secrets.token_hex(16)
        job = json.dumps({"sources": sources, "tests": self.tests, "token": token})
        result = await self.sandbox(
            ["python3", "-I", "run_tests.py"],
            files={"run_tests.py": _RUNNER, "job.json": job},
            timeout=TIMEOUT,
        )
        if result.timed_out:
            return 0.0
        if _STARTED not in result.stdout:
            raise CannotGrade(
                f"the sandbox could not start the tests (exit code {result.exit_code}: "
                f"{result.stderr.strip()[-300:]}). It needs python3 on its PATH."
            )
        return float(result.exit_code == 0 and token in result.stdout)

    def _code(self, reply: str) -> str:
        """The last fenced block that defines the solution: those after it tend to show its use."""
        blocks = re.split(r"(?m)^[ \t]*```.*\n?", reply)[1::2] or [reply]
        for wanted in (f"def {self.entry_point}(", "def ", "class "):
            if defining := [block for block in blocks if wanted in block]:
                return defining[-1]
        return blocks[-1]


def _runnable(tests: str, entry_point: str | None) -> str:
    """The tests, with calls for those that are only defined. Tests that never run would pass anything."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(tests)
    except (SyntaxError, ValueError) as error:
        raise BadField(f"its tests are not valid Python: {error}.") from None
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    running: list[ast.stmt] = []
    for node in tree.body:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) or node.name in used:
            running.append(node)
        elif isinstance(node, ast.FunctionDef) and node.name == "check" and entry_point:
            tests += f"\ncheck({entry_point})"
            running.append(node)
        elif isinstance(node, ast.FunctionDef) and node.name.startswith("test") and not node.args.args:
            tests += f"\n{node.name}()"
            running.append(node)
        elif _asserts(node):
            raise BadField(
                f"nothing calls `{node.name}` in its tests. "
                "Call it, or for `check(candidate)` set `entry_point`."
            )
    if not any(map(_asserts, running)):
        raise BadField("its tests check nothing. Write them as plain `assert` statements.")
    return tests


def _asserts(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Assert | ast.Raise) for node in ast.walk(tree))


def command_runner(client: SandboxClient) -> RunCommand:
    # On a crowded machine, a local command would time out through no fault of its own.
    slots = asyncio.Semaphore((os.cpu_count() or 1) if client._is_local else 1000)

    async def run(argv: list[str], *, files: dict[str, str], timeout: float) -> CommandResult:  # noqa: ASYNC109
        async with slots, await client.start() as sandbox:
            return await sandbox.run(argv, files=files, timeout=timeout)

    return run
