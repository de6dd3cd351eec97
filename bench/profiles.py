"""Samples a gateway with py-spy, and prints each step's share of its time."""

import re
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

# A sample belongs to the innermost frame that one of these patterns finds.
_STEPS = {
    "Decoding the request": r"rolltap/protocols/(?!.*answer\.py)(?!base\.py)|model_in ",
    "Matching its history": r"rolltap/sessions/(matching|rewrites)",
    "Rendering the prompt": r"jinja2/|rolltap/templates/(jinja|renderer|adapter|template)\.py",
    "Encoding it": r"rolltap/templates/prefix_cache|encode \(.*rolltap/templates/",
    "Writing its IDs as JSON": r"^EngineClient\.request ",
    "aiohttp": r"aiohttp/",
    "Reading and checking the engine's reply": r"rolltap/engines/",
    "Parsing it": r"rolltap/templates/(parser|detokenizer|output_format|calls)",
    "Writing the response": r"rolltap/protocols/.*answer\.py|rolltap/server/relay",
    "The journal and the shards": r"rolltap/store/",
    "The call, the turn and the session": r"rolltap/server/(dispatcher|turn|calls|registry|metrics|backend)",
    "Starlette, the guard and the route": r"starlette/|rolltap/server/(?!server\.py)",
    "uvicorn and the event loop": r"uvicorn/|uvloop/",
}
_SHOWN_LINES = 12


@contextmanager
def profiled(process: psutil.Process) -> Iterator[None]:
    """Sample only the thread that holds the GIL, since one that waits for a core would count as busy."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "stacks")
        command = [Path(sys.executable).with_name("py-spy"), "record", "--pid", process.pid, "--output", path]
        flags = ["--gil", "--nonblocking", "--full-filenames", "--rate", 500, "--format", "raw"]
        with subprocess.Popen(list(map(str, command + flags)), stdout=subprocess.DEVNULL) as spy:
            try:
                yield
            finally:
                spy.send_signal(signal.SIGINT)
        _show(path.read_text())


def _show(stacks: str) -> None:
    steps: Counter[str] = Counter()
    lines: Counter[str] = Counter()
    # A stack that changed while it was read can have junk for a name, with line breaks in it.
    for stack, count in re.findall(r"^(.*) (\d+)$", stacks, re.MULTILINE):
        frames = stack.split(";")[::-1]
        found = (step for frame in frames for step, pattern in _STEPS.items() if re.search(pattern, frame))
        steps[next(found, "The rest")] += int(count)
        lines[re.sub(r"\(.*/(\w+/[^/]+)$", r"(\1", frames[0])] += int(count)
    total = steps.total()
    for title, shares in (("Steps", steps.most_common()), ("Lines", lines.most_common(_SHOWN_LINES))):
        print(f"{title}, as shares of {total:,} samples:")
        for name, samples in shares:
            print(f"  {samples / total:6.1%}  {name}")
