"""`rolltap doctor`, against a small engine whose tokenizer and logprobs can be set."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from typer.testing import CliRunner

from rolltap.cli import app
from rolltap.errors import SetupError
from tests.support import conformance, models
from tests.support.processes import free_port


class Engine(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"context_length": 4096})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            tokenizer = self.server.model and models.tokenizer(self.server.model)
            return self.answer(
                {"tokens": tokenizer.encode(body["prompt"], add_special_tokens=False)} if tokenizer else {}
            )
        params, mode = body["sampling_params"], self.server.mode
        logits = -np.log1p(np.arange(1000.0)) * 3 / (1 if mode == "raw" else params["temperature"])
        if mode == "processed" and params.get("top_k", -1) > 0:
            logits = logits[: params["top_k"]]
        top = [[value, 100 + rank, None] for rank, value in enumerate(logits - np.log(np.exp(logits).sum()))]
        meta = {
            "finish_reason": {"type": "length"},
            "output_token_logprobs": top[:1],
            "output_top_logprobs": [top[: body["top_logprobs_num"]]],
        }
        self.answer({"output_ids": [100], "meta_info": meta})

    def answer(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def engine():
    with ThreadingHTTPServer(("127.0.0.1", 0), Engine) as server:
        server.model, server.mode = models.SMOLLM2, "temperature"
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def doctor(*flags, model=models.SMOLLM2):
    """The report on one line, and whether the command passed."""
    done = CliRunner().invoke(app, ["doctor", "--model", model, *map(str, flags)], env={"COLUMNS": "400"})
    assert done.exception is None or isinstance(done.exception, SetupError), done.exception
    return " ".join(done.output.split()), done.exception is None


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("qwen3", "<|im_start|>assistant ⟦<think> I should weigh it. </think> <tool_call>"),
        ("glm5", "</tool_call><|observation|>⟧<tool_response>weight=180g"),
        ("gptoss", "About 180 g.<|return|>⟧<|start|>user"),
        ("deepseek_r1_distill", "<think> ⟦Twice that. </think>About 360 g.<｜end▁of▁sentence｜>⟧"),
        ("cohere2", "⟦About 180 g.<|END_RESPONSE|>⟧<|END_OF_TURN_TOKEN|>"),
    ],
)
def test_the_sample_conversation_shows_what_is_trained(name, trained, tmp_path):
    report, passed = doctor(model=conformance.save_model(conformance.source_of(name), tmp_path))
    assert passed and trained in report and "Row 2" not in report


def test_it_shows_where_a_history_policy_forks(tmp_path):
    model = conformance.save_model(conformance.source_of("qwen3"), tmp_path)
    assert "Row 2 (template_rewrote_history)" in doctor("--history", "template", model=model)[0]


def test_a_format_that_cannot_read_the_templates_calls_is_a_fault(tmp_path):
    model = conformance.save_model(conformance.source_of("qwen3"), tmp_path)
    report, passed = doctor("--tool-format", "xml", model=model)
    assert not passed and "Leave out --tool-format" in report


@pytest.mark.parametrize("mode", ["raw", "temperature", "processed"])
def test_the_meaning_of_logprobs_is_measured(engine, mode):
    engine.mode = mode
    report, passed = doctor("--engine", engine.url)
    assert passed == (mode == "temperature") and f"logprobs {mode}:" in report
    assert passed or f"Pass --logprob-mode {mode}" in report
    assert doctor("--engine", engine.url, "--logprob-mode", mode)[1]


@pytest.mark.parametrize(
    ("model", "passes", "text"),
    [(models.SMOLLM2, True, "yes"), (models.SMOLLM3, False, "no:"), (None, True, "unknown")],
)
def test_the_engines_tokenizer_is_compared(engine, model, passes, text):
    engine.model = model
    report, passed = doctor("--engine", engine.url)
    assert passed == passes and f"same tokenizer {text}" in report


def test_an_engine_that_is_down_is_a_fault():
    report, passed = doctor("--engine", f"http://127.0.0.1:{free_port()}")
    assert not passed and "Check that it is running" in report
