"""Samples a sequence's next token from its logits, with llguidance for constrained decoding."""

import json
from collections import Counter
from functools import cached_property
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer

from rolltap.engines.base import Generation
from rolltap.errors import InvalidRequest
from rolltap.sampling import GREEDY_BELOW, LOGPROB_FLOOR, Alternatives


class TokenSampler:
    """Logprobs mean what SGLang's do: after penalties, grammar and temperature, before top-p and top-k."""

    def __init__(self, generation: Generation, grammar: LLMatcher | None) -> None:
        self._sampling = generation.sampling
        self._alternatives = generation.alternatives
        self._grammar = grammar
        self._counts: Counter[int] = Counter()
        self._random = torch.Generator()
        if self._sampling.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(self._sampling.seed % 2**64)

    def sample(self, logits: torch.Tensor) -> tuple[int, float, Alternatives]:
        logits = self._adjust(logits.to("cpu", torch.float32, copy=True))
        temperature = self._sampling.temperature or 0
        greedy = temperature < GREEDY_BELOW
        logprobs = torch.log_softmax(logits if greedy else logits / temperature, dim=-1)
        token = int(logprobs.argmax()) if greedy else self._draw(logprobs.exp())
        self._counts[token] += 1
        if self._grammar is not None and not self._grammar.consume_token(token):
            raise InvalidRequest(f"The schema failed: {self._grammar.get_error()}", param="response_format")
        top = logprobs.topk(self._alternatives)
        pairs = zip(top.indices.tolist(), top.values.clamp(min=LOGPROB_FLOOR).tolist(), strict=True)
        return token, float(logprobs[token]), list(pairs)

    def _adjust(self, logits: torch.Tensor) -> torch.Tensor:
        sampling = self._sampling
        frequency, presence = sampling.frequency_penalty or 0, sampling.presence_penalty or 0
        repetition = sampling.repetition_penalty or 1
        if self._counts and (frequency or presence or repetition != 1):
            seen = torch.tensor(list(self._counts))
            values = logits[seen] - frequency * torch.tensor(list(self._counts.values())) - presence
            logits[seen] = torch.where(values > 0, values / repetition, values * repetition)
        for token_id, bias in (sampling.logit_bias or {}).items():
            logits[token_id] += bias
        if self._grammar is not None:
            allowed = torch.frombuffer(bytearray(self._grammar.compute_logit_bias()), dtype=torch.uint8)
            logits[allowed[: len(logits)] == 0] = -torch.inf
        return logits

    def _draw(self, weights: torch.Tensor) -> int:
        top_k, top_p, min_p = self._sampling.top_k or -1, self._sampling.top_p or 1, self._sampling.min_p or 0
        if top_k <= 0 and top_p == 1 and not min_p:
            return int(torch.multinomial(weights, 1, generator=self._random))
        weights, order = weights.topk(min(top_k, len(weights)) if top_k > 0 else len(weights))
        weights[(weights.cumsum(0) - weights >= top_p) | (weights < weights[0] * min_p)] = 0
        return int(order[torch.multinomial(weights, 1, generator=self._random)])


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
