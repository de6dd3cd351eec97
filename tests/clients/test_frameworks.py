"""The Python examples of docs/clients.md, each in its framework's own environment."""

import pytest

from tests.clients.install import ENVIRONMENTS
from tests.support.processes import clean_environment, run_cli
from tests.support.rig import call_text, think
from tests.support.scripted import judge
from tests.support.unchanged import assert_unmixed, write_agent

pytestmark = pytest.mark.clients

ANSWER = "They weigh 240 g."
CALLS = [
    think("The pear first.", call_text(item="pear")),
    think("Then the plum.", "Now the plum.\n" + call_text(item="plum")),
    think("Add them.", ANSWER),
]
PARALLEL = [think("Both.", call_text(item="pear") + "\n" + call_text(item="plum")), CALLS[-1]]
CODE = [
    *(
        think("Weigh it.", f"Thought: weigh.\n<code>\nprint(weigh({item!r}))\n</code>")
        for item in ("pear", "plum")
    ),
    think("Add them.", f"<code>\nfinal_answer({ANSWER!r})\n</code>"),
]
FINAL_CALL = [call_text(item="pear"), call_text(item="plum"), call_text("final_answer", answer=ANSWER)]
# A required call is begun by the gateway.
FINAL_CALL = [text.removeprefix('<tool_call>\n{"name":') for text in FINAL_CALL]
TERMINAL = [
    think(
        "The pear first.", call_text("terminal", command="cat pear", security_risk="LOW", summary="Read it")
    ),
    think("Then the plum.", "Now the plum.\n" + call_text("terminal", command="cat plum")),
    think("Add them.", call_text("finish", message=ANSWER)),
]

STRANDS_RESPONSES = {"models.openai ": "models.openai_responses ", "OpenAIModel": "OpenAIResponsesModel"}
STRANDS_MESSAGES = {
    "models.openai ": "models.anthropic ",
    "OpenAIModel": "AnthropicModel",
    'model_id="policy"': 'model_id="policy", max_tokens=4096',
}
LANGGRAPH_RESPONSES = {"ChatOpenAI(": "ChatOpenAI(use_responses_api=True, streaming=True, "}
AGENTS_CHAT = {"agent = ": "import agents; agents.set_default_openai_api('chat_completions')\nagent = "}
PYDANTIC_RESPONSES = {"OpenAIChatModel": "OpenAIResponsesModel"}


def case(heading, environment, *values, edits=None, variant=""):
    # Those in the project's own environment talk to nothing else, so CI runs them too.
    marks = [] if environment else [pytest.mark.real]
    return pytest.param(heading, environment, edits, *values, marks=marks, id=f"{heading} {variant}".strip())


@pytest.mark.parametrize(
    ("heading", "environment", "edits", "script"),
    [
        case("openai: Chat Completions", None, CALLS),
        case("openai: Responses", None, CALLS),
        case("anthropic", None, CALLS),
        case("Strands", None, CALLS),
        case("Strands", None, PARALLEL, edits=STRANDS_RESPONSES, variant="on Responses"),
        case("Strands", None, PARALLEL, edits=STRANDS_MESSAGES, variant="on Messages"),
        case("LangGraph", "langgraph", CALLS),
        case("LangGraph", "langgraph", CALLS, edits=LANGGRAPH_RESPONSES, variant="on Responses"),
        case("OpenAI Agents SDK", "openai-agents", CALLS),
        case("OpenAI Agents SDK", "openai-agents", PARALLEL, variant="in parallel"),
        case("OpenAI Agents SDK", "openai-agents", CALLS, edits=AGENTS_CHAT, variant="on Chat"),
        case("smolagents", "smolagents", CODE),
        case(
            "smolagents", "smolagents", FINAL_CALL, edits={"CodeAgent": "ToolCallingAgent"}, variant="calls"
        ),
        case("Google ADK", "google-adk", CALLS),
        case("Pydantic AI", "pydantic-ai", CALLS),
        case("Pydantic AI", "pydantic-ai", CALLS, edits=PYDANTIC_RESPONSES, variant="on Responses"),
        case("OpenHands", "openhands", TERMINAL),
    ],
)
def test_a_tool_task_leaves_one_exact_row(rig, play, heading, environment, edits, script):
    rig.say(*script)
    status, output = play(rig, heading, environment, edits)
    assert status == 0
    assert ANSWER in output
    assert "180 g" in rig.prompt() and "60 g" in rig.prompt()
    assert [(row["label"], len(row["turns"])) for row in rig.finish()] == [("main", len(script))]


@pytest.mark.parametrize(
    ("heading", "environment", "edits", "raised"),
    [
        case("Strands", None, "ContextWindowOverflowException"),
        case(
            "Strands", None, "ContextWindowOverflowException", edits=STRANDS_RESPONSES, variant="on Responses"
        ),
        case(
            "Strands", None, "ContextWindowOverflowException", edits=STRANDS_MESSAGES, variant="on Messages"
        ),
        case("LangGraph", "langgraph", "ContextOverflowError"),
        case(
            "LangGraph",
            "langgraph",
            "ContextOverflowError",
            edits=LANGGRAPH_RESPONSES,
            variant="on Responses",
        ),
        case("OpenAI Agents SDK", "openai-agents", "openai.BadRequestError"),
        case("smolagents", "smolagents", "AgentGenerationError"),
        case("Google ADK", "google-adk", "ContextWindowExceededError"),
        case("Pydantic AI", "pydantic-ai", "ModelContextWindowExceededError"),
        case(
            "Pydantic AI",
            "pydantic-ai",
            "ModelContextWindowExceededError",
            edits=PYDANTIC_RESPONSES,
            variant="on Responses",
        ),
    ],
)
def test_overflow_becomes_the_frameworks_own_error(make_rig, play, heading, environment, edits, raised):
    status, output = play(make_rig(engine={"window": 50}), heading, environment, edits)
    assert status != 0
    assert raised in output.rpartition("Traceback (most recent call last)")[2]


def test_openhands_condenses_at_our_overflow(make_rig, play):
    rig = make_rig(engine={"window": 12_000})
    # It starts near 7,200 tokens, and each of these adds 1,000.
    floods = [call_text("terminal", command=f"seq {n}000 {n}299") for n in range(1, 6)]
    rig.say(*floods, "Counted.", TERMINAL[-1])
    assert play(rig, "OpenHands", "openhands")[0] == 0
    assert "Counted." in rig.prompt()
    assert [row["fork"] for row in rig.finish()] == [None, "new_conversation", "edited_history"]


def test_langchains_structured_output(rig, play):
    rig.say(*CALLS[:2], '{"grams": 240}')
    edits = {
        "graph = ": "import pydantic\nfrom langchain.agents.structured_output import *\ngraph = ",
        "[weigh]": "[weigh], response_format=ProviderStrategy(pydantic.create_model('Total', grams=int))",
        '["messages"][-1].text': '["structured_response"]',
    }
    assert play(rig, "LangGraph", "langgraph", edits) == (0, "grams=240\n")
    assert "grams" in str(rig.ledger[-1].params)
    assert len(rig.finish()) == 1


def test_xml_arguments_pass_the_agents_sdks_validation(make_rig, play):
    rig = make_rig("qwen3_coder")
    values = "<parameter=item>\n007\n</parameter>\n<parameter=count>\n2\n</parameter>"
    rig.say(f"<tool_call>\n<function=weigh>\n{values}\n</function>\n</tool_call>", ANSWER)
    typed = {"agent = ": "def weigh(item: str, count: int) -> str: return repr((item, count))\nagent = "}
    assert play(rig, "OpenAI Agents SDK", "openai-agents", typed)[0] == 0
    assert "('007', 2)" in rig.prompt()
    assert len(rig.finish()) == 1


def test_64_unchanged_langgraph_rollouts_hold_only_their_own_calls(rig, tmp_path):
    rig.say(*["Noted."] * 128)
    words = {f"t{number}": f"word{number}x" for number in range(64)}
    (tmp_path / "tasks.csv").write_text(
        "id,word\n" + "".join(f"{name},{word}\n" for name, word in words.items())
    )
    flags = ["--gateway", rig.url, "--agent", write_agent(tmp_path, "langgraph")]
    command = [ENVIRONMENTS / "langgraph/bin/python", "-m", "rolltap"]
    done = run_cli(
        "eval", "tasks.csv", *flags, command=command, cwd=tmp_path, env=clean_environment(tmp_path)
    )
    assert done.returncode == 0, done.stderr
    judge(rig.shard_rows(), rig.ledger)
    assert_unmixed(rig.shard_rows(), words)
