"""Probing, encoding and parsing, without a server."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from rolltap.chat import ChatRequest, Message
from rolltap.errors import SetupError
from rolltap.templates.calls.arguments import typed_arguments
from rolltap.templates.escaping import Escaper
from rolltap.templates.jinja import Jinja, TemplateRefusal
from rolltap.templates.parser import Parser
from rolltap.templates.probe import samples
from rolltap.templates.template import Template
from rolltap.templates.vocabulary import Vocabulary, fast_encoder
from tests.support import models


def probed(source, model=models.SMOLLM3):
    return Template(Jinja(source, {}), models.load_template(model).vocabulary, frozenset())


@pytest.mark.parametrize(
    ("model", "name", "reasoning", "calls"),
    [
        (models.SMOLLM3, "qwen2_5", None, "JSON"),
        (models.SMOLLM3, "qwen3", "think", "JSON"),
        (models.SMOLLM3, "qwen3_coder", None, "tagged values"),
        (models.SMOLLM3, None, "think", "JSON"),
        (models.GRANITE, None, None, "JSON"),
        (models.SMOLLM2, None, None, None),
    ],
)
def test_probing_finds_the_formats_and_a_window(model, name, reasoning, calls):
    template = probed(models.trl_template(name).read_text()) if name else models.load_template(model)
    grammar = template.output_format
    assert (grammar.reasoning and grammar.reasoning.opener) == (reasoning and f"<{reasoning}>")
    assert (grammar.calls and grammar.calls.name) == (calls and f"{calls} after <tool_call>")
    assert template.renderer.traits.window


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{% for m in messages %}", "not valid Jinja"),
        ("{{ raise_exception('no') }}", "single user message"),
        ("{{ messages[0].content }}<|im_end|>", "leaves out the text"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "no special token"),
        (
            "{% for m in messages %}[{{ m.reasoning_content }}]{{ m.content }}<|im_end|>{% endfor %}",
            "cannot parse",
        ),
    ],
)
def test_an_unusable_template_is_refused_with_the_reason(source, reason):
    with pytest.raises(SetupError, match=reason):
        probed(source)


@pytest.mark.parametrize(
    "code",
    ["messages.__class__.__mro__", "''.__class__.__mro__", "messages[0].clear()", "namespace().__init__.x"],
)
def test_templates_run_in_a_sandbox(code):
    with pytest.raises(TemplateRefusal, match=r"unsafe|no attribute"):
        Jinja(f"{{{{ {code} }}}}", {}).render([{"clear": 1}], [], {})


def test_an_attribute_that_is_safe_on_one_type_stays_unsafe_on_another():
    jinja = Jinja("{{ namespace(clear=1).clear }}{{ messages.clear() }}", {})
    for _ in range(2):
        with pytest.raises(TemplateRefusal, match="unsafe"):
            jinja.render([{}], [], {})


def test_a_field_is_read_as_jinja_reads_it():
    source = "{% set m = messages[0] %}{{ m.role }} {{ m.gone is defined }} {{ m.items() | list | length }}"
    assert Jinja(source, {}).render([{"role": "user", "items": []}], [], {}) == "user False 2"


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "f", "arguments": {"a": "é"}}']
FRAGMENTS += ["<", "tool_", "\n", " ", "word", "🧭", "STOP", "ST"]


# SmolLM3 has a token for each marker. SmolLM2 spells them out, so that they can span chunks.
@pytest.mark.parametrize("model", [models.SMOLLM3, models.SMOLLM2])
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=14), st.booleans(), st.booleans(), st.booleans(), st.data()
)
def test_any_chunking_parses_to_the_same_reply(model, fragments, thinking, truncated, stop, data):
    template = models.load_template(model, models.trl_template("qwen3"))
    ids = template.vocabulary.encode("".join(fragments))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(ids)))))

    def parse(chunks):
        parser, deltas = (
            Parser(template.output_format, samples.TOOLS, "<think>" * thinking, ["STOP"] * stop),
            [],
        )
        for chunk in chunks:
            if not parser.stop_string:
                parser.feed(chunk)
                deltas.append(parser.take())
        message = parser.finish(truncated=truncated)
        joined = tuple(map("".join, zip(*deltas, parser.take(), strict=True)))
        assert joined == (message.content, message.reasoning)
        return joined, [(call.name, call.arguments) for call in message.tool_calls], message.malformed_call

    whole = parse([ids])
    assert parse([ids[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]) == whole
    assert "\ufffd" not in "".join(whole[0])
    if not stop and not whole[1]:
        assert "".join(whole[0]).count("word") == fragments.count("word")


@given(st.lists(st.integers(0, 127_999), max_size=8))
def test_ids_decode_as_the_tokenizer_decodes_them(ids):
    expected = models.tokenizer(models.SMOLLM3).backend_tokenizer.decode(ids)
    assert models.load_template(models.SMOLLM3).vocabulary.decode(ids) == expected


SPACES = " \t\n\r\x0b\x85\u00a0\u2003\u2028\u3000\u200b\ufeff"
PIECES = [
    "<|im_end|>",
    "<think>",
    "<|end_of_text|>",
    "'s",
    "'LL",
    "12345",
    "👩‍👩‍👧",
    "e\u0301",
    "日本語",
    "مرحبا",
    " the",
]


@pytest.mark.parametrize(
    "model", [models.SMOLLM3, models.SMOLLM2, pytest.param(models.GRANITE, marks=pytest.mark.real)]
)
@settings(max_examples=300)
@given(st.lists(st.text() | st.text(SPACES) | st.sampled_from(PIECES)).map("".join))
def test_the_fast_encoder_gives_the_ids_that_tokenizers_does(model, text):
    vocabulary = models.load_template(model).vocabulary
    assert vocabulary.accelerate()
    assert vocabulary.encode(text) == models.tokenizer(model).encode(text, add_special_tokens=False)


def test_a_fast_encoder_that_disagrees_or_cannot_load_is_not_used():
    tokenizer = models.tokenizer(models.SMOLLM2)
    source = tokenizer.backend_tokenizer.to_str()
    assert fast_encoder(source, lambda text: tokenizer.encode(text.lower()), []) is None
    assert fast_encoder('{"model": {"type": "Unknown"}}', tokenizer.encode, []) is None


def test_a_sentencepiece_vocabulary_escapes_without_gaining_spaces():
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "▁a"]
    tokenizer = Tokenizer(
        BPE({token: id for id, token in enumerate(tokens)}, [("▁", "a")], byte_fallback=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(["</s>"])
    vocabulary = Vocabulary(tokenizer)
    escaper = Escaper(vocabulary, set(), set())
    ids = escaper.encode(f"a</s>{escaper.escape('a </s> 🧭', 'user')}")
    assert vocabulary.decode(ids) == " a</s>a </s> 🧭"
    assert ids.count(vocabulary.added["</s>"]) == 1


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "2.0", 2),
        ({"type": "integer"}, "true", "true"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["integer", "null"]}, "", None),
        ({"enum": [1, 2]}, "2", 2),
        ({"$ref": "#/$defs/Box"}, '{"a": [1]}', {"a": [1]}),
        ({}, "[1]", [1]),
        ({"type": "float"}, "1.5", 1.5),
        ({"type": "int"}, "007", 7),
        ({"type": "uint32"}, "7", 7),
        ({"type": "bool"}, "false", False),
        ({"type": "dict"}, "{'a': 1}", {"a": 1}),
        ({"type": "List[int]"}, "[1]", [1]),
        ({"type": "str"}, "7", "7"),
    ],
)
def test_bare_arguments_take_the_schemas_type(schema, text, value):
    root = {
        "properties": {"x": schema},
        "$defs": {"Box": {"type": "object", "anyOf": [{"$ref": "#/$defs/Box"}]}},
    }
    typed = typed_arguments([("x", text)], root)["x"]
    assert (typed, type(typed)) == (value, type(value))


@pytest.mark.parametrize("model", [models.SMOLLM3, models.GRANITE])
def test_an_opening_that_rollouts_share_is_encoded_once_and_alike(model, monkeypatch):
    template, encoded = probed(models.load_template(model).renderer.jinja.source, model), []
    rules = Message("system", "Be brief, and never write <|im_end|>. " * 99)
    requests = [
        ChatRequest([rules, Message("user", text)], samples.TOOLS) for text in ("A", "\n b", "", "Be brief")
    ]
    expected = [
        template.renderer.escaper.encode(template.renderer.render(r.messages, r.inputs)) for r in requests
    ]
    encode = template._prefix_cache._encode
    monkeypatch.setattr(template._prefix_cache, "_encode", lambda text: encoded.append(text) or encode(text))
    requests.insert(0, ChatRequest([rules, Message("user", "The first question.")], samples.TOOLS))
    assert [template.build_appended(request, None, 0).ids for request in requests][1:] == expected
    assert sum("never write" in text for text in encoded) == 1
