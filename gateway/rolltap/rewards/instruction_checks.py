"""Holds IFEval's 25 checks, under its names for them and for their arguments. Each takes linear time."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal

from msgspec import Meta

Relation = Literal["less than", "at least"]
Count = Annotated[int, Meta(ge=0)]
Text = Annotated[str, Meta(pattern=r"\S")]

_SENTENCE_END = re.compile(r"""(?<![.?!])([.?!]++)(?:[)"'\]}*]++\s*|\s+)(?=\S)""")
_WORD_BEFORE = re.compile(r"[\w.]{0,12}$")
_ABBREVIATION = re.compile(r"(?i)mrs?|ms|dr|prof|st|jr|sr|vs|inc|ltd|co|corp|(?:[a-z]\.)+[a-z]|[a-hj-z]")
_POSTSCRIPTS = {"P.S.": r"p\.\s?s\.", "P.P.S": r"p\.\s?p\.\s?s"}


def _holds(count: int, relation: Relation, bound: int) -> bool:
    return count < bound if relation == "less than" else count >= bound


def _occurrences(text: str, reply: str) -> int:
    return len(re.findall(re.escape(text), reply, re.IGNORECASE))


@cache
def _detectors() -> Any:
    from langdetect.detector_factory import PROFILES_DIRECTORY, DetectorFactory

    factory = DetectorFactory()
    factory.load_profile(PROFILES_DIRECTORY)
    # Detection samples the text, and the same reply must always get the same reward.
    factory.set_seed(0)
    return factory


def known_languages() -> list[str]:
    return list(_detectors().get_lang_list())


def _is_in(reply: str, language: Text) -> bool:
    from langdetect import LangDetectException

    detector = _detectors().create()
    detector.append(reply)
    try:
        return bool(detector.detect() == language)
    except LangDetectException:
        # IFEval passes a reply that is in no language at all, which a policy could learn.
        return False


def _has_keywords(reply: str, keywords: list[Text]) -> bool:
    return all(_occurrences(keyword, reply) for keyword in keywords)


def _repeats_keyword(reply: str, keyword: Text, frequency: Count, relation: Relation) -> bool:
    return _holds(_occurrences(keyword.strip(), reply), relation, frequency)


def _avoids_words(reply: str, forbidden_words: list[Text]) -> bool:
    return not any(re.search(rf"\b{re.escape(word)}\b", reply, re.IGNORECASE) for word in forbidden_words)


def _repeats_letter(reply: str, letter: Text, let_frequency: Count, let_relation: Relation) -> bool:
    return _holds(reply.lower().count(letter.strip().lower()), let_relation, let_frequency)


def _has_sentences(reply: str, num_sentences: Count, relation: Relation) -> bool:
    ends = sum(_ends_sentence(reply, mark) for mark in _SENTENCE_END.finditer(reply))
    return _holds(ends + 1, relation, num_sentences)


def _ends_sentence(reply: str, mark: re.Match[str]) -> bool:
    if not mark[1].endswith("."):
        return True
    before = _WORD_BEFORE.search(reply[max(mark.start() - 12, 0) : mark.start()])
    word = before[0] if before else ""
    is_ordinal = word.isdigit() and reply[mark.end()].islower()
    return not (mark[1].endswith("..") or is_ordinal or _ABBREVIATION.fullmatch(word))


def _has_words(reply: str, num_words: Count, relation: Relation) -> bool:
    return _holds(len(re.findall(r"\w+", reply)), relation, num_words)


def _parts(reply: str, divider: str) -> list[str]:
    """Return the texts between dividers, or none if two dividers have nothing between them."""
    parts = [part.strip() for part in reply.split(divider)]
    return list(filter(None, parts)) if all(parts[1:-1]) else []


def _has_paragraphs(reply: str, num_paragraphs: Annotated[int, Meta(ge=1)]) -> bool:
    return len(_parts(reply, "***")) == num_paragraphs


def _starts_paragraph(
    reply: str, num_paragraphs: Count, nth_paragraph: Annotated[int, Meta(ge=1)], first_word: Text
) -> bool:
    paragraphs = [paragraph for paragraph in reply.split("\n\n") if paragraph.strip()]
    if not nth_paragraph <= len(paragraphs) == num_paragraphs:
        return False
    opening = paragraphs[nth_paragraph - 1].split()[0].lstrip("'\"")
    return re.split(r"""[.,?!'"]""", opening)[0].lower() == first_word.lower()


def _has_placeholders(reply: str, num_placeholders: Count) -> bool:
    return len(re.findall(r"\[[^\[\]\n]*\]", reply)) >= num_placeholders


def _has_postscript(reply: str, postscript_marker: Text) -> bool:
    marker = postscript_marker.strip()
    return bool(re.search(_POSTSCRIPTS.get(marker, re.escape(marker)), reply, re.IGNORECASE))


def _has_bullets(reply: str, num_bullets: Count) -> bool:
    return sum(bool(re.match(r"-|\*(?!\*)", line.lstrip())) for line in reply.split("\n")) == num_bullets


def _gives_set_answer(reply: str) -> bool:
    return any(f"My answer is {answer}." in reply for answer in ("yes", "no", "maybe"))


def _has_highlights(reply: str, num_highlights: Count) -> bool:
    texts = [*re.findall(r"\*([^\n*]*)\*", reply), *re.findall(r"\*\*([^\n*]*)\*\*", reply)]
    return sum(bool(text.strip()) for text in texts) >= num_highlights


def _has_sections(reply: str, section_spliter: Text, num_sections: Count) -> bool:
    return len(re.findall(rf"{re.escape(section_spliter.strip())}\s?\d+", reply)) >= num_sections


def _is_json(reply: str) -> bool:
    try:
        json.loads(re.sub(r"(?i)^```(?:json)?", "", reply).removesuffix("```"))
    except (ValueError, RecursionError):
        return False
    return True


def _has_title(reply: str) -> bool:
    titles = (line.partition("<<")[2].rpartition(">>")[0] for line in reply.split("\n"))
    return any(title.lstrip("<").rstrip(">").strip() for title in titles)


def _has_two_responses(reply: str) -> bool:
    responses = _parts(reply, "******")
    return len(responses) == len(set(responses)) == 2


def _repeats_prompt(reply: str, prompt_to_repeat: Text) -> bool:
    return reply.lower().startswith(prompt_to_repeat.strip().lower())


def _ends_with(reply: str, end_phrase: Text) -> bool:
    return reply.strip('"').lower().endswith(end_phrase.strip().lower())


def _is_quoted(reply: str) -> bool:
    return len(reply) > 1 and reply[0] == reply[-1] == '"'


def _has_capital_words(reply: str, capital_frequency: Count, capital_relation: Relation) -> bool:
    words = re.findall(r"\w+(?:[-./]\w+)*", reply)
    return _holds(sum(word.isupper() for word in words), capital_relation, capital_frequency)


def _is_upper_case(reply: str) -> bool:
    return reply.isupper() and _is_in(reply, "en")


def _is_lower_case(reply: str) -> bool:
    return reply.islower() and _is_in(reply, "en")


def _has_no_comma(reply: str) -> bool:
    return "," not in reply


# Each check takes a reply that has no space around it.
CHECKS: dict[str, Callable[..., bool]] = {
    "change_case:capital_word_frequency": _has_capital_words,
    "change_case:english_capital": _is_upper_case,
    "change_case:english_lowercase": _is_lower_case,
    "combination:repeat_prompt": _repeats_prompt,
    "combination:two_responses": _has_two_responses,
    "detectable_content:number_placeholders": _has_placeholders,
    "detectable_content:postscript": _has_postscript,
    "detectable_format:constrained_response": _gives_set_answer,
    "detectable_format:json_format": _is_json,
    "detectable_format:multiple_sections": _has_sections,
    "detectable_format:number_bullet_lists": _has_bullets,
    "detectable_format:number_highlighted_sections": _has_highlights,
    "detectable_format:title": _has_title,
    "keywords:existence": _has_keywords,
    "keywords:forbidden_words": _avoids_words,
    "keywords:frequency": _repeats_keyword,
    "keywords:letter_frequency": _repeats_letter,
    "language:response_language": _is_in,
    "length_constraints:nth_paragraph_first_word": _starts_paragraph,
    "length_constraints:number_paragraphs": _has_paragraphs,
    "length_constraints:number_sentences": _has_sentences,
    "length_constraints:number_words": _has_words,
    "punctuation:no_comma": _has_no_comma,
    "startend:end_checker": _ends_with,
    "startend:quotation": _is_quoted,
}
