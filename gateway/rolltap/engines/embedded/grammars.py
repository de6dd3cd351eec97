"""Constrained decoding for the embedded engine, by llguidance."""

import json
from functools import cached_property
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from rolltap.engines.base import Generation
from rolltap.errors import InvalidRequest


class Grammars:
    def __init__(self, tokenizer: Any, logits: int) -> None:
        self._tokenizer = tokenizer
        self._logits = logits

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        source = self._tokenizer.backend_tokenizer.to_str()
        size = max(self._logits, len(self._tokenizer))
        return LLTokenizer(source, n_vocab=size, eos_token=self._tokenizer.eos_token_id)

    def matcher(self, generation: Generation) -> LLMatcher | None:
        if (schema := generation.sampling.json_schema) is None:
            return None
        rules = ["start: answer" + (" | call" if generation.schema_escape else ""), f"answer: %json {schema}"]
        if opener := generation.schema_escape:
            # llguidance keeps added tokens apart from text, so a call may go on with any of those by ID.
            added = self._tokenizer.get_added_vocab()
            free = ",".join(
                str(token_id) for token_id in added.values() if token_id not in generation.stop_ids
            )
            first = f"<[{added[opener]}]>" if opener in added else json.dumps(opener)
            rules += [f"call: {first} (TEXT | <[{free}]>)*", r"TEXT: /(.|\n)+/"]
        matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark("\n".join(rules)), log_level=0)
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0]
            raise InvalidRequest(f"The engine refused the schema: {reason}", param="response_format")
        return matcher
