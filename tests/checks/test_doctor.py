"""`rolltap doctor`, against scripted engines that answer its trials as a model would."""

import random
from contextlib import ExitStack, closing

import pytest
from aiohttp import web
from typer.testing import CliRunner

from rolltap.cli import app
from rolltap.errors import SetupError
from rolltap.templates import loading
from tests.support import conformance, models
from tests.support.processes import free_port
from tests.support.scripted import Say, ScriptedEngine
from tests.support.scripted_vllm import ScriptedVLLM


class Improvising:
    """It needs no script. Its tokenizer and what it ignores can be set."""

    model = models.SMOLLM2
    ignored = ()

    def _routes(self):
        return [*super()._routes(), web.post("/tokenize", self._tokenize)]

    async def _tokenize(self, request):
        if self.model is None:
            raise web.HTTPNotFound
        text = (await request.json())["prompt"]
        return web.json_response(
            {"tokens": models.tokenizer(self.model).encode(text, add_special_tokens=False)}
        )

    def _next_say(self, entry):
        params = {name: value for name, value in entry.params.items() if name not in self.ignored}
        if params.get("logit_bias"):
            return Say([int(min(params["logit_bias"]))])
        if params.keys() & {"json_schema", "structured_outputs"}:
            return Say("7")
        unseeded = 42 if self.setup.flags.get("enable_deterministic_inference") else len(self.ledger)
        draws = random.Random(params.get("sampling_seed", unseeded))
        return Say(draws.sample(range(300, 9000), 8))


class ImprovisingSGLang(Improvising, ScriptedEngine):
    pass


class ImprovisingVLLM(Improvising, ScriptedVLLM):
    pass


@pytest.fixture(autouse=True)
def _probe_each_template_once(monkeypatch):
    monkeypatch.setattr(loading, "load_template", models.load_template)


@pytest.fixture
def make_engine():
    with ExitStack() as stack:
        yield lambda kind=ImprovisingSGLang, **setup: stack.enter_context(
            closing(kind(models.tokenizer(models.SMOLLM2), window=4096, **setup))
        )


@pytest.fixture
def engine(make_engine):
    return make_engine()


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
    engine.logprob_mode = mode
    report, passed = doctor("--engine", engine.url)
    assert passed and f"logprobs {mode}:" in report
    assert doctor("--engine", engine.url, "--logprob-mode", "raw")[1] == (mode == "raw")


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


@pytest.mark.parametrize("release", ["0.24.0", "0.35.0"])
def test_a_healthy_vllm_passes(make_engine, release):
    engine = make_engine(ImprovisingVLLM, release=release)
    report, passed = doctor("--engine", engine.url, "--engine-type", "vllm")
    assert passed and "logprobs raw:" in report and "warning policy version not reported" in report
    engine.logprob_mode = "processed"
    assert "logprobs processed:" in doctor("--engine", engine.url, "--engine-type", "vllm")[0]


DETERMINISTIC = {"flags": {"enable_deterministic_inference": True}}


@pytest.mark.parametrize(
    ("setup", "flags", "passes", "text"),
    [
        ({}, [], True, "ok logit_bias applied ok response_format applied ok seeds applied"),
        ({"draft_slots": 8}, [], True, "window of 4,088 tokens"),
        ({"flags": {"speculative_algorithm": "UNO"}}, [], False, "Choose another --speculative-algorithm"),
        ({"key": "k"}, [], False, "Give its --api-key as --engine-key."),
        ({"key": "k"}, ["--engine-key", "k"], True, "same tokenizer yes"),
        ({"adapters": ("a",)}, [], True, "the base model is sampled. To sample one, give its folder"),
        ({"adapters": ("a",)}, ["--engine-model", "b"], False, "choose --engine-model from: base, a"),
        ({"adapters": ("a",)}, ["--engine-model", "a"], True, "the policy is a"),
        ({"model_path": models.SMOLLM2}, [], True, f"the policy is {models.SMOLLM2}"),
        ({"model_path": "other/Model-70B"}, [], False, "serves other/Model-70B, and not"),
        ({"model_path": "/model"}, [], False, "fault same model no:"),
        ({"model_path": "/model"}, ["--engine-model", "base"], True, "the policy is /model"),
        ({"flags": {"dp_size": 2}}, [], True, "one of its 2 data-parallel ranks"),
        ({"router": True}, [], True, "warning logit_bias calls with it get a 400"),
        ({"router": True}, ["--routed-experts"], False, "sglang-router 0.3 drops the field"),
        (DETERMINISTIC, [], True, "a call without one gets a random one"),
        (DETERMINISTIC | {"router": True}, [], False, "fault samples are all alike"),
        ({"release": "0.5.15"}, [], True, "seeds ignored by this engine"),
        ({}, ["--routed-experts"], True, "4 experts a token"),
        ({"ignores_routing_offset": True}, ["--routed-experts"], False, "does not fit its tokens"),
    ],
)
def test_each_setups_trap_is_found(make_engine, setup, flags, passes, text):
    report, passed = doctor("--engine", make_engine(**setup).url, *flags)
    assert passed == passes and text in report, report


@pytest.mark.parametrize(
    ("field", "name"), [("logit_bias", "logit_bias"), ("json_schema", "response_format")]
)
def test_a_parameter_that_is_accepted_and_has_no_effect_is_a_fault(engine, field, name):
    engine.ignored = (field,)
    report, passed = doctor("--engine", engine.url)
    assert not passed and f"fault {name} accepted and not applied" in report


def test_an_earlier_runs_weights_are_a_fault(make_engine):
    engine = make_engine(model_path=models.SMOLLM2)
    engine.weights, engine.version = "/runs/earlier/published/3", "3"
    report, passed = doctor("--engine", engine.url)
    assert not passed and "weights replaced by those of /runs/earlier/published/3" in report
