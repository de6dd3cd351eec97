"""`--chat-template-kwargs`, wherever it can be given."""

import json
from pathlib import Path

import pytest
from msgspec import structs

from rolltap.api.given import Given
from rolltap.config import DriverConfig, GatewayConfig
from rolltap.errors import SetupError
from rolltap.protocols.template_defaults import TemplateDefaults
from rolltap.rollouts.identity import Identity, identify
from rolltap.server import server
from rolltap.templates import loading
from tests.support import models
from tests.support.commands import invoke
from tests.support.evals import on_engine
from tests.support.rig import user

OFF = {"enable_thinking": False}
GO = [user("go")]


def test_each_api_gets_the_defaults_and_a_requests_own_values_outrank_them(make_rig):
    rig = make_rig(chat_template_kwargs=OFF)
    chat = {"model": "m", "messages": GO, "max_tokens": 9}
    requests = [
        ("chat/completions", chat, False),
        ("chat/completions", chat | {"chat_template_kwargs": {"other": 1}}, False),
        ("chat/completions", chat | {"chat_template_kwargs": {"enable_thinking": True}}, True),
        ("responses", {"input": "go"}, False),
        ("messages", chat, False),
        ("messages", chat | {"thinking": {"type": "adaptive"}}, True),
    ]
    assert rig.plain_render(GO, enable_thinking=True) != rig.plain_render(GO, **OFF)
    for number, (path, body, thinks) in enumerate(requests):
        rig.say("Hi.")
        rig.post(body, f"s{number}", f"/v1/{path}").raise_for_status()
        assert rig.prompt() == rig.plain_render(GO, enable_thinking=thinks)
    counted = rig.post({"model": "m", "messages": GO}, "new", "/v1/messages/count_tokens").json()
    assert counted["input_tokens"] == len(rig.ledger[0].prompt)

    rig.say("One.", "Two.")
    rig.chat([*GO, rig.chat(GO, "turns"), user("on")], "turns")
    assert len(rig.finish("turns")) == 1


def test_a_requests_effort_outranks_the_defaults(make_rig):
    rig = make_rig(chat_template_kwargs={"enable_thinking": True})
    rig.say("Hi.")
    rig.chat(GO, reasoning_effort="none")
    assert rig.prompt() == rig.plain_render(GO, **OFF)


@pytest.mark.real
def test_an_evaluation_takes_the_flag(rig, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "go", "answer": "1"}')
    rig.say("1")
    flags = ["--store", tmp_path / "eval", "--chat-template-kwargs", json.dumps(OFF)]
    invoke("eval", tmp_path / "tasks.jsonl", *on_engine(rig), *flags)
    assert rig.prompt().endswith("</think>\n\n")


def test_text_and_mappings_give_one_setting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rolltap.toml").write_text("chat_template_kwargs = { b = 1, a = false }")
    given = [
        {},
        {"chat_template_kwargs": {"a": False, "b": 1}},
        {"chat_template_kwargs": '{"b": 1, "a": false}'},
    ]
    texts = {Given("train", keys).values["chat_template_kwargs"] for keys in given}
    texts |= {DriverConfig.from_shim_keys(keys).server.chat_template_kwargs for keys in given[1:]}
    assert texts == {'{"a":false,"b":1}'}
    assert GatewayConfig(chat_template_kwargs="{}").template_defaults == {}
    assert GatewayConfig().template_defaults is None


@pytest.mark.parametrize("value", ["enable_thinking=false", "[1]", "", 3, {"a": object()}])
def test_what_is_no_json_object_is_refused(value):
    with pytest.raises(SetupError, match="must be a JSON object"):
        Given("serve", {"chat_template_kwargs": value})


@pytest.mark.parametrize(
    ("variables", "message"),
    [({"enable_thinkng": False}, "no variable `enable_thinkng`"), ({"messages": []}, "the gateway sets it")],
)
def test_a_variable_that_cannot_work_is_refused_at_the_start(variables, message):
    with pytest.raises(SetupError, match=message):
        TemplateDefaults(models.load_template(models.SMOLLM3, models.trl_template("qwen3")), variables)


def test_a_run_from_before_the_flag_resumes_only_without_it():
    plain, switched = (
        identify([], DriverConfig().update(chat_template_kwargs=value).settings()) for value in (None, OFF)
    )
    stored = Identity({name: part for name, part in plain.parts.items() if name != "--chat-template-kwargs"})
    assert plain.changes_from(stored) == []
    assert switched.changes_from(stored) == switched.changes_from(plain) == ["--chat-template-kwargs"]


@pytest.mark.real
@pytest.mark.parametrize(("given", "used"), [(None, OFF), ({}, {}), ({"enable_thinking": True}, {})])
def test_a_models_saved_variables_apply_unless_others_are_given(make_rig, monkeypatch, given, used):
    vocabulary, chat = loading.load_tokenizer(models.SMOLLM3)
    saved = structs.replace(chat, template_defaults=OFF | {"of_another_template": 1})
    monkeypatch.setattr(loading, "load_tokenizer", lambda model: (vocabulary, saved))
    monkeypatch.setattr(server, "load_template", loading.load_template)
    rig = make_rig(chat_template_kwargs=given)
    rig.say("Hi.")
    rig.chat(GO)
    assert rig.prompt() == rig.plain_render(GO, **used)
