"""Tells random text, such as a secret, from the words and numbers that a name is made of."""

import math
import re

# This is 16 hex digits, or 11 letters and digits of both cases. A name's short hash has fewer.
_SECRET_BITS = 64
# A time in microseconds, written out as a date, has 20 digits.
_LONGEST_NUMBER = 20
_LONGEST_WORD = 24
_LONGEST_ABBREVIATION = 5

_UUID = re.compile(r"[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}", re.IGNORECASE)
# Some keys are written in groups of equal length.
_GROUPS = re.compile("|".join(rf"\b[^\W_]{{{size}}}(?:-[^\W_]{{{size}}}){{3,}}\b" for size in (4, 5, 6)))
_RUN = re.compile(r"[A-Za-z0-9]+")
_NUMBER_OR_SHORT = re.compile(r"\d+|.{1,5}|[a-z]{1,12}")
_HEX = re.compile(r"(?:0x)?(?:[0-9a-f]+|[0-9A-F]+)")
_LONG_NUMBER = re.compile(rf"\d{{{_LONGEST_NUMBER + 1}}}")
_LETTERS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_VOWEL = re.compile(r"[aeiouy]")
_UNSPEAKABLE = re.compile(r"[^aeiouy]{5}|q[^uw]|[jqxz].*[jqx]|[jqx].*z")


def looks_random(text: str) -> bool:
    """Return whether text has enough in it, beside words and numbers, to be a generated secret."""
    if _UUID.search(text):
        return True
    joined = _GROUPS.sub(lambda groups: groups[0].replace("-", ""), text)
    return sum(map(_random_bits, _RUN.findall(joined))) >= _SECRET_BITS


def _random_bits(run: str) -> float:
    """Estimate the random bits in a run of letters and digits. One that can be read has none."""
    if _LONG_NUMBER.search(run):
        return len(run) * math.log2(10)
    if _NUMBER_OR_SHORT.fullmatch(run):
        return 0
    if _HEX.fullmatch(run):
        return len(run) * math.log2(16)
    if _is_readable(run):
        return 0
    return len(run) * math.log2(36 if run.islower() or run.isupper() else 62)


def _is_readable(run: str) -> bool:
    """Return whether a run is made of words and numbers, with few abbreviations among them."""
    parts = _LETTERS.findall(run)
    abbreviations = [part for part in parts if not _is_word(part.lower())]
    # Random letters often pass for a word, but seldom for a long one with a capital.
    capitalized = sum(len(part) > 3 and part.istitle() and part not in abbreviations for part in parts)
    allowed = max(capitalized, 1 if len(run) <= _LONGEST_WORD else 0)
    return len(abbreviations) <= allowed and all(len(part) <= _LONGEST_ABBREVIATION for part in abbreviations)


def _is_word(letters: str) -> bool:
    has_vowels = len(_VOWEL.findall(letters)) >= max(1, len(letters) // 4)
    return 3 <= len(letters) <= _LONGEST_WORD and has_vowels and not _UNSPEAKABLE.search(letters)
