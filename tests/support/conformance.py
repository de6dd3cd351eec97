"""Walks a chat template through a conversation, and checks Rolltap against transformers' render of it.

`python -m tests.support.conformance` prints the table of models for docs/models.md.
"""

import json
import random
import re
import struct
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

from msgspec import structs
from tokenizers import Tokenizer, decoders, pre_tokenizers, trainers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from rolltap.chat import ChatRequest, Message, Setup, ToolCall, same_message
from rolltap.sessions.records import Turn
from rolltap.templates.jinja import Jinja
from rolltap.templates.parser import Parser
from rolltap.templates.template import Template
from rolltap.templates.vocabulary import Vocabulary
from tests.support import models

SPECIAL = re.compile(
    r"<\|[^|<>\s']+\|>|<｜[^｜<>]+｜>|｜DSML｜|<\|[a-z_]+>|<[a-z_]+\|>|\[/?[A-Z_]{3,}\]|<(?:start|end)_of_\w+>|</s>"
)
ADDED = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls|assistant)>")
BOS, EOS = "<|bos|>", "<|eos|>"

PARAMETERS = {
    "code": {"type": "string", "description": "A string that may look like a number."},
    "note": {"type": "string", "description": "Any text."},
    "count": {"type": "integer", "description": "How many."},
    "scale": {"type": "number", "description": "A factor."},
    "hot": {"type": "boolean", "description": "Whether it is hot."},
    "tags": {"type": "array", "items": {"type": "string"}, "description": "Labels."},
    "box": {"type": "object", "properties": {"side": {"type": "integer"}}, "description": "A box."},
}
SCHEMA = {"type": "object", "properties": PARAMETERS, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"To {name}.", "parameters": SCHEMA}}
    for name in ("weigh", "look-up")
]
ARGUMENTS = [
    {"code": "007", "count": 7, "hot": False, "scale": -1.5},
    {
        "note": '  def f(x):\n\treturn "it\'s C:\\new" < 3, {y}  # 🧭 ',
        "tags": ["a b", "1"],
        "box": {"side": 2},
    },
    {},
]


def names():
    folder = models.trl_template("qwen3").parent
    return sorted(path.stem for path in folder.glob("*.jinja") if "_training" not in path.stem)


def source_of(name):
    return models.trl_template(name).read_text()


def tokenizer_for(source, extra=()):
    """A small byte-level tokenizer with merges from the template's own text, and with its special tokens."""
    tokenizer = Tokenizer(BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([source], trainer)
    roles = [f"<|{role}|>" for role in ("system", "user", "assistant")] if "'<|' +" in source else []
    tokenizer.add_special_tokens(sorted({BOS, EOS, *SPECIAL.findall(source), *roles, *extra}))
    tokenizer.add_tokens(sorted(set(ADDED.findall(source))))
    return tokenizer


def save_model(source, folder, **attributes):
    """A folder that `--model` takes, with no weights."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer_for(source), bos_token=BOS, eos_token=EOS, chat_template=source
    )
    vars(tokenizer).update(attributes)
    tokenizer.save_pretrained(folder)
    return str(folder)


def template_for(source, extra=(), eos=(), **options):
    vocabulary = Vocabulary(tokenizer_for(source, extra))
    eos_ids = frozenset(vocabulary.added[token] for token in (EOS, *eos))
    return Template(Jinja(source, {"bos_token": BOS, "eos_token": EOS}), vocabulary, eos_ids, **options)


@dataclass
class Result:
    template: Template
    # What the replies that parsed back held.
    seen: set[str] = field(default_factory=set)
    # How many prompts were compared with a full render, and how many not, as the template rewrote its prefix.
    compared: int = 0
    rewritten: int = 0


class Walk:
    def __init__(self, source, template):
        self.source, self.template, self.traits = source, template, template.renderer.traits
        self.vocabulary = template.vocabulary
        self.result = Result(template)
        self.random = random.Random(0)

    def run(self):
        self.converse(Setup(), self.chat(reasoning=False))
        self.converse(Setup(), self.chat(reasoning=True))
        if not self.template.no_tools:
            self.converse(Setup(json.dumps(TOOLS)), self.loop(reasoning=False))
            self.converse(Setup(json.dumps(TOOLS)), self.loop(reasoning=True))
        return self.result

    def chat(self, *, reasoning):
        messages = [Message("system", "Be brief.")]
        for number in range(3):
            reply = Message("assistant", f"Answer {number}: 🧭 a < b.", f"Thought {number}." * reasoning)
            messages += [Message("user", f"Question {number}?"), reply]
        return [*messages[:5], Message("system", "Late rule."), *messages[5:]]

    def loop(self, *, reasoning):
        messages = [Message("system", "Be brief."), Message("user", "Question 0?")]
        rounds = [ARGUMENTS[:1], ARGUMENTS[1:2], ARGUMENTS[2:], *[ARGUMENTS[:2]] * self.traits.parallel_calls]
        for number, group in enumerate(rounds):
            calls = tuple(
                ToolCall(f"id{number}{at:06}", TOOLS[at]["function"]["name"], json.dumps(value))
                for at, value in enumerate(group)
            )
            messages.append(Message("assistant", "", f"Thought {number}." * reasoning, calls))
            messages += [Message("tool", f"Result {call.id}.", tool_call_id=call.id) for call in calls]
        answer = Message("assistant", "Answer.", "Last thought." * reasoning)
        return [*messages, answer, Message("user", "Question 1?"), answer]

    def render(self, messages, setup, *, prompt):
        """transformers' render, of the messages in the shape that this template takes."""
        fitter = self.template.renderer._fitter
        tools = fitter.tools(setup)
        [text], _ = render_jinja_template(
            [fitter.messages(messages, tools, None)],
            tools=tools or None,
            chat_template=self.source,
            add_generation_prompt=prompt,
            bos_token=BOS,
            eos_token=EOS,
        )
        return text

    def converse(self, setup, messages):
        replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
        for at, following in pairwise([*replies, None]):
            prompt = self.render(messages[:at], setup, prompt=True)
            assert all(m.content in prompt for m in messages[:at] if m.role != "assistant"), "text was lost"
            if at == replies[0]:
                first = self.template.append(ChatRequest(messages[:at], setup), None, 0)
                assert first.ids == self.vocabulary.encode(prompt)
                assert all(tool["function"]["name"] in prompt for tool in setup.tools)
            sampled = self.check_reply(messages[:at], messages[at], setup, prompt)
            if following:
                self.check_tail(messages[:following], at + 1, setup, prompt, sampled)

    def check_reply(self, before, reply, setup, prompt):
        """Parse what the template writes for a reply, and return it as a model would have sampled it."""
        whole, encode = self.render([*before, reply], setup, prompt=False), self.vocabulary.encode
        ours, theirs = (encode(text.rpartition(before[-1].content)[2]) for text in (prompt, whole))
        shared = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), len(ours))
        ids, stops = theirs[shared:], self.template.grammar.stop_ids
        ids = ids[: next((i + 1 for i, id in enumerate(ids) if id in stops), len(ids))]
        if reply.reasoning not in self.vocabulary.decode(theirs):
            reply = structs.replace(reply, reasoning="")

        cuts = sorted(self.random.randrange(len(ids)) for _ in range(4))
        for edges in ([0, len(ids)], range(len(ids) + 1), [0, *cuts, len(ids)]):
            parser, deltas = Parser(self.template.grammar, setup, self.vocabulary.decode(theirs[:shared])), []
            for start, end in pairwise(edges):
                parser.feed(ids[start:end])
                deltas.append(parser.take())
            parsed = parser.finish(truncated=False)
            assert same_message(parsed, reply) and parsed.reasoning == reply.reasoning, (parsed, reply)
            assert not parsed.malformed_call
            assert tuple(map("".join, zip(*deltas, parser.take(), strict=True))) == (
                parsed.content,
                parsed.reasoning,
            )
        held = {"reasoning": reply.reasoning, "calls": reply.tool_calls, "parallel": reply.tool_calls[1:]}
        self.result.seen |= {name for name, value in held.items() if value}
        return ids if shared == len(ours) else None

    def check_tail(self, messages, start, setup, prompt, sampled):
        full = self.render(messages, setup, prompt=True)
        vocabulary, stops = self.vocabulary, self.template.grammar.stop_ids
        tail = self.template.renderer.tail(messages, start, setup)
        assert full.endswith(tail) and all(message.content in tail for message in messages[start:])
        if sampled is not None and sampled[-1] not in stops:
            # The template has no closer of its own, and the model ends with the next message's opener.
            sampled = [*sampled, vocabulary.encode(tail)[0]]
            assert sampled[-1] in stops
        if sampled is None or not full.startswith(prompt + vocabulary.decode(sampled[:-1])):
            self.result.rewritten += 1
            return
        request = ChatRequest(messages, setup)
        added = self.template.append(request, turn_with(sampled), start).ids
        rest = vocabulary.encode(full[len(prompt + vocabulary.decode(sampled[:-1])) :])
        # A sampled stop token stays, also where the template would write another.
        assert added == rest[1:] and (sampled[-1] == rest[0] or sampled[-1] in self.traits.enders)
        self.result.compared += 1


def turn_with(sampled):
    blank = dict.fromkeys(field.name for field in structs.fields(Turn) if field.required)
    return Turn(**blank | {"sampled": struct.pack(f"<{len(sampled)}i", *sampled)})


@cache
def walk(name):
    source = source_of(name)
    # These write no calls themselves, and their tokenizers have the markers.
    extra = ["<|tool_call_start|>", "<|tool_call_end|>"] if name.startswith("lfm2") else []
    return Walk(source, template_for(source, extra)).run()


def table():
    groups = {}
    for name in names():
        template = walk(name).template
        grammar, traits = template.grammar, template.renderer.traits
        notes = {
            "Rolltap lists the tools": traits.describe_tools,
            "Rolltap writes past calls": traits.inline_calls,
            "one call a reply": not traits.parallel_calls,
            "renders the whole history each turn": not traits.window,
            "refuses tools": template.no_tools and "tool_calls" in source_of(name),
        }
        formats = [f"`{form.name}`" if form else "none" for form in (grammar.calls, grammar.reasoning)]
        groups.setdefault((*formats, "; ".join(note for note, holds in notes.items() if holds)), []).append(
            name
        )
    rows = [f"| {', '.join(group)} | {' | '.join(key)} |" for key, group in groups.items()]
    return "\n".join(["| Templates | Calls | Reasoning | Notes |", "|---|---|---|---|", *rows])


if __name__ == "__main__":
    print(table())
