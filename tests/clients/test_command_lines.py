"""The Claude Code and Codex examples of docs/clients.md, with a fresh home and a made-up key."""

import json
import shlex

import pytest

from tests.support.rig import call_text, think

pytestmark = pytest.mark.clients

TASK = '"What do a pear and a plum weigh together?"'
ANSWER = "They weigh 240 g."
# Each prints about 3,000 tokens.
FLOODS = [f"seq {n}000 {n}999" for n in (1, 2, 3)]

either_way = pytest.mark.parametrize(
    "hints", [{}, {"CLAUDE_CODE_GATEWAY_HINT_HEADERS": 1}], ids=["plain", "hints"]
)


def shapes(rows):
    return [(row["label"], len(row["turns"])) for row in rows]


def test_claude_code_leaves_one_exact_row(rig, play, workspace):
    plum, total = str(workspace / "plum"), str(workspace / "total")
    # It replays these calls without the `cd`, without the trailing spaces, and with `replace_all`.
    rig.say(
        think(
            "Both.",
            call_text("Bash", command=f"cd {workspace} && cat pear") + call_text("Read", file_path=plum),
        ),
        think("Note it.", "Noting it.\n" + call_text("Write", file_path=total, content="230 g  \n")),
        think("Wrong.", call_text("Edit", file_path=total, old_string="230", new_string="240")),
        think("Done.", ANSWER),
    )
    assert play(rig, "Claude Code", "claude-code") == (0, ANSWER + "\n")
    assert (workspace / "total").read_text() == "240 g\n"
    assert "180 g" in rig.prompt() and "60 g" in rig.prompt()
    assert "x-anthropic-billing-header" not in rig.prompt()
    assert shapes(rig.finish()) == [("main", 4)]


@either_way
def test_claude_codes_sub_agent_has_its_own_label(rig, play, hints):
    delegate = call_text("Agent", description="Weigh", prompt="Weigh the fruit", run_in_background=False)
    rig.say(call_text("CronList"), delegate, "240 g", ANSWER)
    assert play(rig, "Claude Code", "claude-code", ENABLE_TOOL_SEARCH="false", **hints)[0] == 0
    assert shapes(rig.finish()) == [("main", 3), ("subagent", 1)]


def test_claude_code_loads_a_deferred_tool_in_a_new_row(rig, play):
    rig.say(call_text("ToolSearch", query="select:CronList", max_results=1), call_text("CronList"), ANSWER)
    assert play(rig, "Claude Code", "claude-code")[0] == 0
    assert [row["fork"] for row in rig.finish()] == [None, "tools_changed"]


@either_way
def test_claude_codes_title_is_a_side_call(rig, play, hints):
    rig.say('{"title": "Fruit weights", "has_topic": true}')
    request = {
        "subtype": "generate_session_title",
        "description": "Weigh a pear and a plum",
        "persist": False,
    }
    line = shlex.quote(json.dumps({"type": "control_request", "request_id": "1", "request": request}))
    flags = "--verbose --input-format stream-json --output-format stream-json"
    output = play(rig, "Claude Code", "claude-code", {TASK: f"{flags} < <(echo {line}; sleep 10)"}, **hints)[
        1
    ]
    assert "Fruit weights" in output
    assert shapes(rig.finish()) == [("side", 1)]


@either_way
def test_claude_code_compacts_at_our_overflow(make_rig, play, hints):
    rig = make_rig(engine={"window": 20_000})
    rig.say(*(call_text("Bash", command=flood) for flood in FLOODS), "<summary>Counted.</summary>", ANSWER)
    assert play(rig, "Claude Code", "claude-code", **hints) == (0, ANSWER + "\n")
    assert "Counted." in rig.prompt()
    rows = rig.finish()
    assert [row["label"] for row in rows] == ["main", "main", "compaction"]
    assert rows[0]["status"] == "completed"


def test_claude_code_counts_its_context(rig, play):
    status, output = play(rig, "Claude Code", "claude-code", {TASK: "/context"})
    assert (status, rig.ledger) == (0, [])
    assert "System prompt" in output


def test_codex_leaves_one_exact_row(rig, play, workspace):
    rig.say(
        think("Both.", call_text("exec_command", cmd="cat pear") + call_text("exec_command", cmd="cat plum")),
        think("Note it.", "Noting it.\n" + call_text("exec_command", cmd="echo 240 g > total")),
        think("A tool in a namespace.", call_text("goals__get_goal")),
        think("Done.", ANSWER),
    )
    status, output = play(rig, "Codex", "codex")
    assert (status, ANSWER in output) == (0, True)
    assert (workspace / "total").read_text() == "240 g\n"
    assert "180 g" in rig.prompt() and "60 g" in rig.prompt() and '{"goal":null' in rig.prompt()
    assert shapes(rig.finish()) == [("main", 4)]


def test_codex_on_its_default_model_calls_a_custom_tool(rig, play):
    script = 'text(await tools.exec_command({cmd: "cat pear"}))'
    rig.say(call_text("exec", code=script), call_text("exec", input=script), ANSWER)
    assert play(rig, "Codex", "codex", {" --model policy": ""})[0] == 0
    assert "SyntaxError" in rig.prompt() and "180 g" in rig.prompt()
    assert shapes(rig.finish()) == [("main", 3)]


def test_codexs_sub_agent_has_its_own_label(rig, play):
    # The two agents race for the scripted replies, so both are given the same ones.
    wait = call_text("collaboration__wait_agent", timeout_ms=10_000)
    rig.say(
        call_text("collaboration__spawn_agent", message="Count the crates", task_name="count"), wait, wait
    )
    rig.say(*[ANSWER] * 3)
    assert play(rig, "Codex", "codex", {" --model policy": ""})[0] == 0
    rig.http.post("/sessions/s1/finish", json={})
    rows = {row["label"]: row for row in rig.shard_rows()}
    assert "Payload:\n\nCount the crates" in rig.text(rows["subagent"]["token_ids"])


def test_codex_takes_a_reply_that_was_cut_short(rig, play):
    rig.open(sampling_overrides={"max_tokens": 5})
    rig.say("word " * 20)
    assert play(rig, "Codex", "codex")[0] == 0
    assert [(row["status"], len(row["turns"])) for row in rig.finish()] == [("truncated", 1)]


def test_codex_knows_our_overflow(make_rig, play):
    rig = make_rig(engine={"window": 14_000})
    rig.say(*(call_text("exec_command", cmd=flood) for flood in FLOODS))
    assert "ran out of room in the model's context window" in play(rig, "Codex", "codex")[1]
    assert [row["status"] for row in rig.finish()] == ["truncated"]


def test_codex_compacts_at_its_limit(rig, play):
    rig.say(*(call_text("exec_command", cmd=flood) for flood in FLOODS[:2]), "Counted.", ANSWER)
    limit = {"codex exec": "codex exec -c model_auto_compact_token_limit=12000"}
    assert play(rig, "Codex", "codex", limit)[0] == 0
    assert "Counted." in rig.prompt()
    assert [row["label"] for row in rig.finish()] == ["main", "main", "compaction"]
