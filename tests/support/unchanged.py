"""Agents as people have them already. Each names its task's word in two turns."""

import json
import re
import textwrap

_TURNS = """
def turns(word):
    return [f"Remember {word}.", f"Repeat {word}."]
"""

AGENTS = {
    "openai": """
        import openai
        client = openai.OpenAI()

        def solve(task):
            messages = []
            for text in turns(task["word"]):
                messages.append({"role": "user", "content": text})
                reply = client.chat.completions.create(model="gpt-5", messages=messages)
                messages.append(reply.choices[0].message)
            return 1
    """,
    "openai-async-responses": """
        import openai
        client = openai.AsyncOpenAI()

        async def solve(task):
            last = None
            for text in turns(task["word"]):
                call = client.responses.stream(model="gpt-5", input=text, previous_response_id=last)
                async with call as stream:
                    last = (await stream.get_final_response()).id
            return 1
    """,
    "openai-on-threads": """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        import openai
        pool = ThreadPoolExecutor(3)

        def ask(messages):
            reply = openai.chat.completions.create(model="gpt-5", messages=messages)
            messages.append(reply.choices[0].message)

        def solve(task):
            first, second = ({"role": "user", "content": text} for text in turns(task["word"]))
            messages = [first]
            pool.submit(ask, messages).result()
            thread = threading.Thread(target=ask, args=([*messages, second],))
            thread.start()
            thread.join()
            return 1
    """,
    "anthropic": """
        import anthropic
        client = anthropic.Anthropic()

        def solve(task):
            messages = []
            for text in turns(task["word"]):
                messages.append({"role": "user", "content": text})
                reply = client.messages.create(model="claude", max_tokens=99, messages=messages)
                messages.append({"role": "assistant", "content": reply.content})
            return 1
    """,
    "anthropic-async": """
        import anthropic
        client = anthropic.AsyncAnthropic()

        async def solve(task):
            messages = []
            for text in turns(task["word"]):
                messages.append({"role": "user", "content": text})
                async with client.messages.stream(model="claude", max_tokens=99, messages=messages) as stream:
                    messages.append({"role": "assistant", "content": await stream.get_final_text()})
            return 1
    """,
    "strands": """
        from strands import Agent
        from strands.models.openai import OpenAIModel
        model = OpenAIModel(model_id="gpt-5")

        def solve(task):
            agent = Agent(model=model, callback_handler=None)
            for text in turns(task["word"]):
                agent(text)
            return 1
    """,
    "langgraph": """
        from langchain.agents import create_agent
        from langchain_openai import ChatOpenAI
        graph = create_agent(ChatOpenAI(model="gpt-4.1"))

        def solve(task):
            messages = []
            for text in turns(task["word"]):
                messages = graph.invoke({"messages": [*messages, ("user", text)]})["messages"]
            return 1
    """,
}


def write_agent(folder, name):
    (folder / "unchanged_agent.py").write_text(textwrap.dedent(AGENTS[name]) + _TURNS)
    return f"{folder}/unchanged_agent.py:solve"


def assert_unmixed(rows, words):
    """Each task has one row of two turns, with its own word and no other."""
    assert sorted(row["task_id"] for row in rows) == sorted(words)
    for row in rows:
        assert len(row["turns"]) == 2
        assert re.findall(r"word\d+x", json.dumps(row["messages"])) == [words[row["task_id"]]] * 2
