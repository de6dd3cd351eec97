"""Chat templates that no model has: random markers, keys and separators around each shape of call."""

import json
import random
from dataclasses import dataclass

from tests.support.conformance import chatml

SHAPES = ["object", "list", "keyed", "named", "tagged", "python"]
_STYLES = ["<{}>", "<|{}|>", "[{}]", "<<{}>>", "@@{}@@", "⟦{}⟧", "%{}%", "##{}:", "<x:{}>"]


@dataclass
class Invented:
    source: str
    markers: list[str]
    # Those of the markers that are special tokens.
    tokens: list[str]


def _text(text):
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"


def _loop(variables, items, body, separator):
    between = f"{{% if not loop.last %}}{_text(separator)}{{% endif %}}"
    return f"{{% for {variables} in {items} %}}{body}{between}{{% endfor %}}"


class _Inventor:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.markers = []

    def word(self):
        return "".join(self.random.choices("bcdfghjklmnpqrstvwxz", k=self.random.randint(4, 7)))

    def marker(self):
        style = self.random.choice(_STYLES)
        self.markers.append(style.format(self.word().upper() if style == "[{}]" else self.word()))
        return self.markers[-1]

    def space(self):
        return self.random.choice(["", "", "\n", " "])

    def pair(self, chance=1.0):
        if self.random.random() >= chance:
            return "", ""
        return self.marker() + self.space(), self.space() + self.marker()

    def json_object(self):
        fields = [f"'{self.word()}': f.name", f"'{self.word()}': f.arguments"]
        fields += self.random.choice([[], ["'kind': 'call'"], [f"'{self.word()}': c.id"]])
        self.random.shuffle(fields)
        return "{{ {" + ", ".join(fields) + "} | tojson(indent=" + self.random.choice(["none", "2"]) + ") }}"

    def tagged(self):
        before_key, after_key = self.marker(), self.marker()
        padding = self.random.choice(["", "\n"])
        value = self.random.choice(["{{ v if v is string else v | tojson }}", "{{ v }}", "{{ v | tojson }}"])
        after = _text(padding + self.marker() + self.random.choice(["", "\n"]))
        if self.random.random() < 0.2:
            del self.markers[-3:]
            before_key, after_key, after = "<", ">", _text(padding + "</") + "{{ k }}>"
        argument = _text(before_key) + "{{ k }}" + _text(after_key + padding) + value + after
        head = self.random.choice([self.marker(), "\n"])
        return "{{ f.name }}" + _text(head) + _loop("k, v", "f.arguments.items()", argument, "")

    def python(self):
        (opener, closer), assign = self.random.choice([("()", "="), ("{}", ":"), ("()", ": ")])
        argument = "{{ k }}" + _text(assign) + "{{ v | tojson }}"
        arguments = _loop("k, v", "f.arguments.items()", argument, self.random.choice([",", ", "]))
        return "{{ f.name }}" + _text(opener) + arguments + _text(closer)

    def call(self, shape):
        if shape in ("object", "list"):
            return self.json_object()
        if shape == "keyed":
            return "{{ {f.name: f.arguments} | tojson }}"
        if shape == "named":
            head = self.random.choice([self.marker(), " ", "\n"])
            return "{{ f.name }}" + _text(head) + "{{ f.arguments | tojson }}"
        return self.tagged() if shape == "tagged" else self.python()

    def calls(self, shape):
        listed = shape == "list" or (shape in ("keyed", "python") and self.random.random() < 0.5)
        if listed:
            block, around, separator = self.pair(0.8), ("", ""), self.random.choice([",", ", ", ",\n"])
            block = block[0] + "[", "]" + block[1]
        else:
            block, around, separator = self.pair(0.4), self.pair(), self.space()
        body = "{% set f = c.function %}" + _text(around[0]) + self.call(shape) + _text(around[1])
        return _text(self.space() + block[0]) + _loop("c", "m.tool_calls", body, separator) + _text(block[1])


def invent(shape, seed):
    inventor = _Inventor(f"{shape} {seed}")
    source = chatml(inventor.calls(shape))
    markers = list(inventor.markers)
    opener, closer = inventor.pair()
    field = inventor.random.choice(["reasoning_content", "thinking"])
    reasoning = f"{{% if m.{field} %}}{_text(opener)}{{{{ m.{field} }}}}{_text(closer)}{{% endif %}}"
    source = source.replace("{% else %}{{ m.content }}", "{% else %}" + reasoning + "{{ m.content }}")
    tokens = [marker for marker in inventor.markers if inventor.random.random() < 0.5]
    return Invented(source, markers, tokens)
