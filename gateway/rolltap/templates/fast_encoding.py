"""fastokens as a stand-in for `tokenizers`' encoder, which would be most of a turn's CPU time."""

import logging
from collections.abc import Callable, Iterable

logger = logging.getLogger("rolltap")

Encode = Callable[[str], list[int]]

_SAMPLES = [
    "def f(x):\n\treturn x ** 2  # It's 1234567.89, isn't it? I'LL see.\r\n\r\n    \n",
    "  leading, trailing  \n\n\n \t \u00a0\u2003\u2028\u3000\u200b\ufeff\x00\x1f\x85 end ",
    "naïve cafe\u0301 ﬁ Ａ① ǅ İß ½ x²",
    "Привет Γειά مرحبا שלום नमस्ते สวัสดี 你好，世界 こんにちは 한국어 \u1112\u1161\u11ab",  # noqa: RUF001
    "🧭 👩‍👩‍👧‍👦 🇳🇿 1️⃣ ✌🏽 \U000e0041 \U0010ffff",
    '{"a": [1, 2.5e-3, null], "url": "https://x.example/a_b?c=d"} ' + "=" * 300 + " " * 70 + "a" * 200,
]


def fast_encoder(tokenizer_json: str, reference: Encode, added_tokens: Iterable[str]) -> Encode | None:
    """A faster encoder, if there is one that gives the reference's IDs on every sample."""
    try:
        import fastokens

        tokenizer = fastokens.Tokenizer.from_json_str(tokenizer_json)
    except (ImportError, ValueError) as error:
        logger.debug("fastokens cannot serve this tokenizer: %s", error)
        return None

    def encode(text: str) -> list[int]:
        try:
            ids: list[int] = tokenizer.encode(text, add_special_tokens=False).ids
        except ValueError:
            # Its regular expressions have limits that extreme text can reach.
            return reference(text)
        return ids

    around_added = "".join(f"{token}a {token} \n{token}{token}" for token in added_tokens)
    if all(encode(text) == reference(text) for text in (*_SAMPLES, "".join(_SAMPLES), around_added)):
        return encode
    logger.debug("fastokens gives other IDs than tokenizers does, and is not used")
    return None
