"""An MCP server with one tool, which reads the database and can change nothing."""

import sqlite3
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

DATABASE = Path(__file__).resolve().with_name("finance.sqlite")
MAX_ROWS = 20
MAX_STEPS = 1_000_000
MAX_CHARACTERS = 2000
# One call of some other functions, such as printf, can take seconds, and counts as one step.
FUNCTIONS = "abs avg coalesce count lag lead like lower max min rank round row_number sum total upper".split()


def authorize(action: int, table: str | None, name: str | None, *_: str | None) -> int:
    """Allow only reading. A read-only connection could still attach, and so write, other files."""
    is_safe_call = action == sqlite3.SQLITE_FUNCTION and name in FUNCTIONS
    is_reading = action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ)
    return sqlite3.SQLITE_OK if is_reading or is_safe_call else sqlite3.SQLITE_DENY


database = sqlite3.connect(f"{DATABASE.as_uri()}?mode=ro", uri=True, cached_statements=0)
SCHEMA = "\n".join(sql for (sql,) in database.execute("SELECT sql FROM sqlite_master WHERE type = 'table'"))
database.set_authorizer(authorize)
database.set_progress_handler(lambda: True, MAX_STEPS)
database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_CHARACTERS)
server = MCPServer("finance", log_level="ERROR")


@server.tool(description=f"Run one SQLite SELECT on these tables. Money is in dollars.\n{SCHEMA}")
async def query(sql: str) -> str:
    try:
        cursor = database.execute(sql)
        rows = cursor.fetchmany(MAX_ROWS + 1)
    except sqlite3.Error as error:
        raise ToolError(f"{error}. Send one SELECT that does little work.") from None
    header = [column[0] for column in cursor.description or ()]
    table = "\n".join(" | ".join(map(str, row)) for row in [header, *rows[:MAX_ROWS]])
    is_cut = len(rows) > MAX_ROWS or len(table) > MAX_CHARACTERS
    return f"{table[:MAX_CHARACTERS]}\n[There is more. Ask for less.]" if is_cut else table


if __name__ == "__main__":
    server.run()
