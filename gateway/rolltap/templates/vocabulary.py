"""This module encodes text to token IDs, and decodes token IDs to bytes."""

import hashlib
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property

import msgspec
from tokenizers import AddedToken, Tokenizer

from rolltap.errors import SetupError
from rolltap.utils.memory import release_free_memory

_ANCHOR = "\U0010fffd\U0010fffc"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SAMPLE = "a naïve 🧭 test,\n  日本語"
# Loading the faster encoder takes seconds and over 100 MB, which less text than this would never repay.
BUSY_CHARACTERS = 1_000_000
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


def _byte_alphabet() -> dict[int, int]:
    """Map characters from U+0100 on to the unprintable bytes that they mean in a byte-level vocabulary."""
    unprintable = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
    return {256 + index: byte for index, byte in enumerate(unprintable)}


def any_of(texts: list[str]) -> str:
    """Return a pattern that matches any of these texts, and prefers the longest."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class Pieces(dict[int, bytes]):
    """This maps each token ID to the bytes that it stands for, which are worked out on first use."""

    def __init__(self, tokenizer: Tokenizer, added: dict[str, int]) -> None:
        super().__init__({token_id: text.encode() for text, token_id in added.items()})
        self._tokenizer = tokenizer
        byte_level = tokenizer.decoder is not None and tokenizer.decoder.decode(["a", "Ġb"]) == "a b"
        self._alphabet = _byte_alphabet() if byte_level else None

    def __missing__(self, token_id: int) -> bytes:
        # A model's output layer is often padded beyond its vocabulary: those IDs decode to nothing.
        token: str = self._tokenizer.id_to_token(token_id) or ""
        if self._alphabet is not None:
            piece = token.translate(self._alphabet).encode("latin-1")
        elif byte := _BYTE_TOKEN.fullmatch(token):
            piece = bytes.fromhex(byte[1])
        else:
            piece = token.replace("▁", " ").encode()
        self[token_id] = piece
        return piece


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._fast: Encode | None = None
        self._slow_characters = 0
        # This holds the thread that will load the faster encoder, until that is started.
        self._accelerators: list[threading.Thread] = []
        self._added_tokens: dict[int, AddedToken] = tokenizer.get_added_tokens_decoder()
        self.added = {token.content: token_id for token_id, token in self._added_tokens.items()}
        self.special = frozenset(token_id for token_id, token in self._added_tokens.items() if token.special)
        self.size: int = tokenizer.get_vocab_size()
        self.pieces = Pieces(tokenizer, self.added)

        decoded = self.decode(self.encode(_SAMPLE))
        if decoded not in (_SAMPLE, " " + _SAMPLE):
            raise SetupError(
                "This tokenizer does not give back the text that it encodes. "
                "Rolltap needs a byte-level one, or a SentencePiece one with byte fallback."
            )
        self.prepends_space = decoded != _SAMPLE

        self._ordinary = Tokenizer(tokenizer.model)
        self._ordinary.normalizer = tokenizer.normalizer
        self._ordinary.pre_tokenizer = tokenizer.pre_tokenizer
        self._ordinary.add_tokens([AddedToken(_ANCHOR, normalized=False)])

    def accelerate(self) -> bool:
        """Encode with a faster library from now on, if it passes a check. Loading it takes seconds."""
        self._fast = self._fast or fast_encoder(self.to_json(), self._encode, self.added)
        release_free_memory()
        return self._fast is not None

    def accelerate_when_busy(self) -> None:
        """Have `accelerate` run on a thread, once enough text has been encoded to make it worthwhile."""
        # It is no daemon, since the interpreter must not end while the library is building its tables.
        self._accelerators = [threading.Thread(target=self.accelerate, name="rolltap-encoder", daemon=False)]

    def encode(self, text: str) -> list[int]:
        if self._fast:
            return self._fast(text)
        self._slow_characters += len(text)
        if self._slow_characters >= BUSY_CHARACTERS:
            # Several threads encode, and only one of them can pop it.
            with suppress(IndexError):
                self._accelerators.pop().start()
        return self._encode(text)

    def sample_ids(self) -> list[int]:
        """Encode awkward texts and every added token. Two vocabularies that differ here are not alike."""
        return [token_id for text in _samples(self.added) for token_id in self._encode(text)]

    def to_json(self) -> str:
        source: str = self._tokenizer.to_str()
        return source

    def _encode(self, text: str) -> list[int]:
        # The batch call skips offsets and releases the GIL; the plain one does neither.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def encode_ordinary(self, text: str, *, first: bool) -> list[int]:
        """Encode text without recognising any added token in it."""
        # Some tokenizers add a space at the very start only, so later text goes behind an anchor.
        ids: list[int] = self._ordinary.encode(text if first else _ANCHOR + text).ids[0 if first else 1 :]
        if len(text) > 1 and not self._added_tokens.keys().isdisjoint(ids):
            # The model's own merges can reach an added token too.
            half = len(text) // 2
            head = self.encode_ordinary(text[:half], first=first)
            return head + self.encode_ordinary(text[half:], first=False)
        return ids

    def decode(self, ids: list[int]) -> str:
        return b"".join(map(self.pieces.__getitem__, ids)).decode(errors="replace")

    def split(self, text: str) -> list[str | int]:
        """Split text at its added tokens as the tokenizer would, and give those tokens as IDs."""
        parts: list[str] = self._added_pattern.split(text)
        for index in range(1, len(parts), 2):
            token = self._added_tokens[self.added[parts[index]]]
            if token.lstrip:
                parts[index - 1] = parts[index - 1].rstrip()
            if token.rstrip:
                parts[index + 1] = parts[index + 1].lstrip()
        return [self.added[part] if index % 2 else part for index, part in enumerate(parts) if part]

    def find_added(self, text: str, start: int = 0) -> Iterator[re.Match[str]]:
        """Find the added tokens in a text, except those that are only white space."""
        return (match for match in self._added_pattern.finditer(text, start) if match[0].strip())

    def divides(self, token: str) -> bool:
        """Return whether cutting a text just before this added token leaves its encoding unchanged."""
        added = self._added_tokens[self.added[token]]
        within = any(token in other for other in self.added if other != token)
        return not (added.lstrip or added.normalized or added.single_word or within)

    def added_in(self, *texts: str) -> list[str]:
        return [match[0] for text in texts for match in self.find_added(text)]

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({any_of(list(self.added))})")

    @cached_property
    def digest(self) -> str:
        """Return a hash of what each ID means, whichever library version saved or loaded the tokenizer."""
        return hashlib.sha256(msgspec.json.encode(self._tokenizer.get_vocab(), order="sorted")).hexdigest()


def _samples(added_tokens: Iterable[str]) -> list[str]:
    around_added = "".join(f"{token}a {token} \n{token}{token}" for token in sorted(added_tokens))
    return [*_SAMPLES, "".join(_SAMPLES), around_added]


def fast_encoder(tokenizer_json: str, reference: Encode, added_tokens: Iterable[str]) -> Encode | None:
    """Return a faster encoder, if one is installed and gives the reference's IDs on every sample."""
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
            # Extreme text can exceed the limits of fastokens' regular expressions.
            return reference(text)
        return ids

    if all(encode(text) == reference(text) for text in _samples(added_tokens)):
        return encode
    logger.debug("fastokens gives other IDs than tokenizers does, and is not used")
    return None
