"""What the checks inside the trainers' environments share."""

import json
import os

import httpx
import pytest
from transformers import AutoTokenizer

from tests.support.commands import invoke
from tests.support.scripted import ScriptedEngine
from tests.support.vision import PAD, expand_as_qwen, file_of, noise, url_of

MODEL = os.environ["TINY_MODEL"]
# Six tokens.
PICTURE = noise(1, 96, 64)
SEEING_TASK = {"prompt": "What is lit?", "image": url_of(PICTURE), "answer": "a lantern was lit"}
QWEN = os.environ["TINY_QWEN"]
AGENT = "tests.support.trainees:planned"


@pytest.fixture
def engine():
    scripted = ScriptedEngine(AutoTokenizer.from_pretrained(MODEL))
    scripted.say(*["a lantern was lit"] * 100)
    yield scripted
    scripted.close()


def see(scripted):
    """Make the engine a vision server, and return the ID of its placeholder."""
    scripted.tokenizer = AutoTokenizer.from_pretrained(QWEN)
    scripted.expand = expand_as_qwen(scripted.tokenizer)
    return scripted.tokenizer.convert_tokens_to_ids(PAD)


async def generate(engine, prompt, params, images=()):
    """What a trainer's server would get from SGLang: IDs, logprobs, and why it finished."""
    async with httpx.AsyncClient() as http:
        body = {"rid": os.urandom(8).hex(), "input_ids": prompt, "sampling_params": params}
        body["image_data"] = [url_of(file_of(image)) for image in images or ()]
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
