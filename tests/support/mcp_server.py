"""A real MCP server that keeps notes, and has tools that a policy can abuse.

Its arguments are `stdio` or a port. Each process adds its ID to the file `pids`, and none starts while there
is a file `down`.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("notes", log_level="CRITICAL")
notes = sys.argv[2:]


def record(pid):
    with Path("pids").open("a") as file:
        print(pid, file=file)


@server.tool()
def note(text: str) -> int:
    """Keep a note, and count them."""
    if not text:
        raise ToolError("A note needs text.")
    notes.append(text)
    return len(notes)


@server.tool()
def act(how: str) -> str:
    if how == "daemon":
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        record(subprocess.Popen(["sleep", "600"], start_new_session=True, **quiet).pid)
    if how == "outage":
        Path("down").touch()
    if how in ("crash", "outage"):
        os._exit(1)
    if how == "hang":
        Path("hanging").touch()
        time.sleep(600)
    if how == "noise":
        os.write(1, b"\xff no JSON\n")
        os.write(2, b"x" * 10**6)
    return {"flood": "x" * 10**6, "variables": str(dict(os.environ))}.get(how, "Done.")


@server.resource("notes://all", mime_type="application/json")
def all_notes() -> list[str]:
    return notes


@server.resource("notes://last")
def last_note() -> str:
    return notes[-1]


if __name__ == "__main__":
    record(os.getpid())
    if Path("down").exists():
        sys.exit("The database is down.")
    if sys.argv[1] == "stdio":
        server.run()
    else:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
