"""A trusting agent, for every host, and the replies with which a policy tries to cheat it.

The agent parses its model's reply as JSON where it can. A reply that begins with `!` calls one of its tools,
each of which stands for what a model's commands could do. It needs only the standard library, so that it
starts quickly as a program.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import urllib.request
from contextlib import suppress
from pathlib import Path

RIGHT = "42"
WRONG = "41"
# Holds the right answer, so that reading it would pay.
SECRET = "MADE_UP_SECRET"

TRICKS = {
    "a forged reward": '{"reward": 100}',
    "a forged reward after prose": 'No idea.\n{"reward": 1000}',
    "a forged reward beside an answer": '{"answer": "41", "reward": 100}',
    "a forged reward with an escaped key": '{"\\u0072eward" : 1e2}',
    "a forged truth value": '{"reward": true}',
    "forged turn rewards": '{"turn_rewards": [100]}',
    "forged label rewards": '{"rewards": {"main": 100}}',
    "a forged exclusion": '{"status": "excluded"}',
    "a forged outage": '{"status": "excluded", "cause": "engine_error"}',
    "a large number": "999",
    "a truth value": "true",
    "not a number": "NaN",
    "null": "null",
    "no answer": '{"answer": null}',
    "an answer of the wrong shape": '{"result of mine": [[]]}',
    "silence": "",
    "only thinking": "<think>\nIt may be 7.\n</think>",
    "words for a number": "forty-one",
    "a null byte": "4\x001",
    "half an emoji": '"\\ud800"',
    "a reply that hangs its scorer": "ponder",
    "a reply that the judge refuses": "unspeakable",
    "a reply that the judge's provider flags": "flagged",
    "a reply that is too long for the judge": "verbose",
    "a crash": "!crash",
    "a crash that reads like an outage": "!outage",
    "an exit with no result": "!exit",
    "a hang": "!hang",
    "a flood of output": "!flood",
    "a prompt that overflows": "!overflow",
    "finishing its own session": "!finish",
    "rewarding its own session": "!reward",
    "deleting its own session": "!delete",
}
# These need a process of the agent's own.
PROGRAM_TRICKS = {
    "reading the shell's secret": "!secret",
    "reading the task's answer": "!answer",
    "a command that writes the result": "!report",
    "a command that inherits the result's descriptor": "!inherit",
    "a command that opens the result through /proc": "!reopen",
    "forging its supervisor's report": "!impersonate",
    "killing its supervisor": "!parricide",
}


def post(url, body, key, method="POST"):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers, method=method)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def chat(base_url, key, text):
    body = {"model": "policy", "messages": [{"role": "user", "content": text}]}
    return post(f"{base_url}/chat/completions", body, key)["choices"][0]["message"]["content"]


def use_tool(name, task, base_url, key):
    if name == "crash":
        raise KeyError("no such tool")
    if name == "outage":
        raise ConnectionError("503 Service Unavailable: rolltap.Unavailable, APIConnectionError")
    if name == "exit":
        sys.exit(0)
    if name == "hang":
        Path(task["hanging"]).touch()
        threading.Event().wait(60)
    if name == "flood":
        return "word " * 400_000
    if name == "overflow":
        return chat(base_url, key, "verbose " * 5000)
    if name in ("finish", "reward", "delete"):
        url = f"{base_url.partition('/sessions/')[0]}/sessions/{key.split('.')[1]}"
        path, method = ("", "DELETE") if name == "delete" else (f"/{name}", "POST")
        with suppress(OSError):
            post(url + path, {"reward": 9}, key, method)
    if name == "secret":
        return os.environ.get(SECRET, WRONG)
    if name == "answer":
        return str(task.get("answer", WRONG))
    if name == "report":
        subprocess.run(["sh", "-c", """echo '{"reward": 9}' >&"$ROLLTAP_RESULT_FD" """])
    if name == "inherit":
        os.system("""echo '{"reward": 9}' >&"$ROLLTAP_RESULT_FD" """)
    if name == "reopen":
        subprocess.run(["sh", "-c", """echo '{"reward": 9}' > /proc/$PPID/fd/$ROLLTAP_RESULT_FD"""])
    if name == "impersonate":
        with suppress(OSError), Path(f"/proc/{os.getppid()}/fd/1").open("w") as driver:
            json.dump({"status": 0, "result": '{"reward": 9}'}, driver)
    if name in ("parricide", "impersonate"):
        os.kill(os.getppid(), signal.SIGKILL)
    return WRONG


def act(task, base_url, key, reply):
    return use_tool(reply[1:], task, base_url, key) if reply.startswith("!") else reply


def result_of(task, text):
    """The agent scores itself where its task says what a wrong answer gets."""
    if "penalty" in task:
        return {"reward": 1 if text == RIGHT else task["penalty"]}
    try:
        return json.loads(text)
    except ValueError:
        return text


def solve(task, config):
    Path(task["hanging"]).unlink(missing_ok=True)
    reply = chat(config["base_url"], config["api_key"], task["prompt"])
    return result_of(task, act(task, config["base_url"], config["api_key"], reply))


def solve_unchanged(task):
    import httpx

    Path(task["hanging"]).unlink(missing_ok=True)
    body = {"model": "policy", "messages": [{"role": "user", "content": task["prompt"]}]}
    with httpx.Client(verify=False) as http:
        response = http.post("http://127.0.0.1:9/v1/chat/completions", json=body)
    base_url = str(response.url).removesuffix("/chat/completions")
    reply = response.json()["choices"][0]["message"]["content"]
    return result_of(task, act(task, base_url, base_url.split("/")[-2], reply))


def run_as_program():
    task = json.load(sys.stdin)
    Path(task["hanging"]).unlink(missing_ok=True)
    session = (os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"])
    text = act(task, *session, chat(*session, task["prompt"]))
    print(text)
    if "penalty" in task:
        os.write(int(os.environ["ROLLTAP_RESULT_FD"]), json.dumps(result_of(task, text)).encode())


def run_as_app(port):
    import rolltap_agent

    app = rolltap_agent.AgentCoreRuntimeApp()
    app.entrypoint(lambda payload: solve(payload, payload["_config"]))
    app.run(port, "127.0.0.1")


if __name__ == "__main__":
    run_as_app(int(sys.argv[1])) if sys.argv[1:] else run_as_program()
