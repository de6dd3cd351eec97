"""What the checks inside the trainers' environments share."""

import json
import os

import httpx
import pytest
from transformers import AutoTokenizer

from tests.support.commands import invoke
from tests.support.scripted import ScriptedEngine

MODEL = os.environ["TINY_MODEL"]
AGENT = "tests.support.trainees:planned"


@pytest.fixture
def engine():
    scripted = ScriptedEngine(AutoTokenizer.from_pretrained(MODEL))
    scripted.say(*["a lantern was lit"] * 100)
    yield scripted
    scripted.close()


async def generate(engine, prompt, params):
    """What a trainer's server would get from SGLang: IDs, logprobs, and why it finished."""
    async with httpx.AsyncClient() as http:
        body = {"rid": os.urandom(8).hex(), "input_ids": prompt, "sampling_params": params}
        output = (await http.post(f"{engine.url}/generate", json=body)).json()
    meta = output["meta_info"]
    return (
        output["output_ids"],
        [entry[0] for entry in meta["output_token_logprobs"]],
        meta["finish_reason"]["type"],
    )


def as_row(prompt, response, mask, logprobs):
    """A trainer's record in the shape that the ledger judges."""
    zeros = [0] * len(prompt)
    return {"token_ids": prompt + response, "loss_mask": zeros + mask, "logprobs": zeros + logprobs}


def write_recipe(backend, plans, folder, *flags):
    """The folder that `rolltap train` writes for these tasks, and would launch."""
    tasks = folder / "tasks.jsonl"
    tasks.write_text(
        "".join(json.dumps({"id": name, "name": name, "plan": plan}) + "\n" for name, plan in plans.items())
    )
    (folder / "held.jsonl").write_text(json.dumps({"name": "held", "plan": [[0.5, 2]]}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "execvp", lambda *_: None)
        own = ["--agent", AGENT, "--val-tasks", folder / "held.jsonl", "--store", folder / "it's a store"]
        invoke("train", tasks, "--backend", backend, "--model", MODEL, "--run-id", "r", *own, *flags)
    return folder / "it's a store/runs/r"
