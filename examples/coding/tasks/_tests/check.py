"""Calls a function of the agent's code for each case in cases.json, and writes the reward.

The code runs in another process, as the agent's user, and is given only the arguments. What it returns comes
back as JSON, so nothing that it prints, patches or defines takes part in the comparison.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path("/tests")
LOGS = Path("/logs/verifier")
AS_AGENT = {"user": "agent", "group": "agent", "extra_groups": [], "env": {}}
SECONDS = 20
FILE_BYTES = 1 << 20
CALLER = """
import importlib, json, os, sys
module, function, calls = json.load(sys.stdin)
results = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
sys.path.insert(0, "/srv")
function = getattr(importlib.import_module(module), function)
json.dump([function(*arguments) for arguments in calls], results)
results.close()
"""


def limit_files() -> None:
    resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_BYTES, FILE_BYTES))


def returned_values(module: str, function: str, calls: list[object]) -> object:
    """Return a list of what the calls returned, or None if the code failed."""
    with tempfile.TemporaryFile() as results, (LOGS / "errors.txt").open("wb") as errors:
        try:
            subprocess.run(
                [sys.executable, "-I", "-c", CALLER],
                input=json.dumps([module, function, calls]).encode(),
                stdout=results,
                stderr=errors,
                timeout=SECONDS,
                preexec_fn=limit_files,
                **AS_AGENT,
            )
            results.seek(0)
            return json.load(results)
        except (subprocess.TimeoutExpired, ValueError, RecursionError):
            return None
        finally:
            # Nothing that the code started may outlive it.
            subprocess.run(["/bin/sh", "-c", "kill -KILL -1"], stderr=subprocess.DEVNULL, **AS_AGENT)


def main() -> None:
    # The agent's user can neither read the expected values nor write the reward.
    TESTS.chmod(0o700)
    LOGS.chmod(0o755)
    tests = json.loads((TESTS / "cases.json").read_text())
    calls = [case["arguments"] for case in tests["cases"]]
    returned = returned_values(tests["module"], tests["function"], calls)
    passed = returned == [case["returns"] for case in tests["cases"]]
    print(f"{'Passed' if passed else 'Failed'}: the calls returned {returned!r:.2000}")
    # Harbor would prefer this file.
    (LOGS / "reward.json").unlink(missing_ok=True)
    (LOGS / "reward.txt").write_text(str(int(passed)))


if __name__ == "__main__":
    main()
