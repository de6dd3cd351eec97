"""This module samples a batch's next tokens on the model's device. llguidance enforces JSON schemas."""

import json
import secrets
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from llguidance import LLMatcher, LLTokenizer
from xxhash import xxh3_64_intdigest

from rolltap.engines.base import Generation
from rolltap.errors import InvalidRequest
from rolltap.sampling import GREEDY_BELOW, LOGPROB_FLOOR, Alternatives, Sampling, SamplingMask

# A mask of more tokens than this would cost too much to store.
_MOST_SURVIVORS = 4096


class SampledToken(NamedTuple):
    id: int
    logprob: float
    alternatives: Alternatives
    mask: SamplingMask | None


class SamplingState:
    """This holds one sequence's sampling parameters, random seed, token counts and grammar."""

    def __init__(self, generation: Generation, grammar: LLMatcher | None) -> None:
        sampling = generation.sampling
        self.sampling = sampling
        self.alternatives = generation.alternatives
        self.greedy = (sampling.temperature or 0) < GREEDY_BELOW
        self.truncates = (sampling.top_k or -1) > 0 or (sampling.top_p or 1) < 1 or bool(sampling.min_p)
        self.wants_masks = generation.wants_masks and self.truncates and not self.greedy
        self._grammar = grammar
        self._counts: Counter[int] = Counter()
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64
        self._position = len(generation.prompt)

    def uniform(self) -> float:
        """Return a random number in [0, 1) that depends on the seed and position, and not on the batch."""
        return (xxh3_64_intdigest(self._position.to_bytes(8), self._seed) >> 11) / 2**53

    def adjust(self, logits: torch.Tensor) -> None:
        """Apply the sequence's penalties, bias and grammar to its row of logits, in place."""
        sampling = self.sampling
        frequency = sampling.frequency_penalty or 0
        presence = sampling.presence_penalty or 0
        repetition = sampling.repetition_penalty or 1
        if self._counts and (frequency or presence or repetition != 1):
            seen = list(self._counts)
            values = logits[seen] - frequency * logits.new_tensor(list(self._counts.values())) - presence
            logits[seen] = torch.where(values > 0, values / repetition, values * repetition)
        if bias := sampling.logit_bias:
            logits[list(bias)] += logits.new_tensor(list(bias.values()))
        if self._grammar is not None:
            allowed = torch.frombuffer(bytearray(self._grammar.compute_logit_bias()), dtype=torch.uint8)
            logits.masked_fill_(allowed[: len(logits)].to(logits.device) == 0, -torch.inf)

    def accept(self, token: SampledToken) -> None:
        # Masks are of use only if every token has one.
        self.wants_masks = token.mask is not None
        self._counts[token.id] += 1
        self._position += 1
        if self._grammar is not None and not self._grammar.consume_token(token.id):
            raise InvalidRequest(f"The schema failed: {self._grammar.get_error()}", param="response_format")


def sample(logits: torch.Tensor, states: Sequence[SamplingState]) -> list[SampledToken]:
    """Sample one token for each row of logits.

    The logprobs mean what SGLang's do: they come after penalties, grammar and temperature, and before top-p
    and top-k.
    """
    logits = logits.float()
    for row, state in zip(logits, states, strict=True):
        state.adjust(row)
    temperatures = [[1 if state.greedy else state.sampling.temperature] for state in states]
    if any(temperature != [1] for temperature in temperatures):
        logits /= logits.new_tensor(temperatures)
    # This works in place, because on a CPU allocating this much memory takes longer than the arithmetic.
    logprobs = torch.log_softmax(logits, -1, out=logits)
    greedy = [row for row, state in enumerate(states) if state.greedy]
    masks: dict[int, SamplingMask] = {}
    if len(greedy) == len(states):
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        weights = logprobs.exp()
        if rows := [row for row, state in enumerate(states) if state.truncates and not state.greedy]:
            weights[rows] = _truncated(weights[rows], [states[row].sampling for row in rows])
        tokens = _draw(weights, [state.uniform() for state in states])
        tokens[greedy] = logprobs[greedy].argmax(-1, keepdim=True)
        if rows := [row for row, state in enumerate(states) if state.wants_masks]:
            masks = _masks(weights, tokens, rows)

    chosen = logprobs.gather(1, tokens)[:, 0].tolist()
    return [
        SampledToken(
            token, chosen[row], _alternatives(logprobs[row], states[row].alternatives), masks.get(row)
        )
        for row, token in enumerate(tokens[:, 0].tolist())
    ]


def _alternatives(logprobs: torch.Tensor, count: int) -> Alternatives:
    if not count:
        return []
    top = logprobs.topk(count)
    return list(zip(top.indices.tolist(), top.values.clamp(min=LOGPROB_FLOOR).tolist(), strict=True))


def _masks(weights: torch.Tensor, tokens: torch.Tensor, rows: list[int]) -> dict[int, SamplingMask]:
    """Return the masks of these rows of truncated probabilities, except where too many tokens survive."""
    top, order = weights[rows].topk(min(_MOST_SURVIVORS + 1, weights.shape[1]))
    counts = (top > 0).sum(-1).tolist()
    logprobs = (weights.gather(1, tokens)[rows, 0] / top.sum(-1, dtype=torch.float64)).log().tolist()
    # A row of NaN has no survivors.
    return {
        row: SamplingMask(sorted(ids[:count].tolist()), logprob)
        for row, ids, count, logprob in zip(rows, order.cpu(), counts, logprobs, strict=True)
        if 0 < count <= _MOST_SURVIVORS
    }


def _truncated(weights: torch.Tensor, settings: list[Sampling]) -> torch.Tensor:
    """Return the probabilities with zero for the tokens that top-k, top-p or min-p exclude."""
    size = weights.shape[1]
    counts = [
        min(sampling.top_k, size) if sampling.top_k and sampling.top_k > 0 else size for sampling in settings
    ]
    top_k = weights.new_tensor(counts)[:, None]
    # A sum can round up to 1 before the last token.
    masses = [sampling.top_p if (sampling.top_p or 1) < 1 else torch.inf for sampling in settings]
    top_p = weights.new_tensor(masses)[:, None]
    min_p = weights.new_tensor([sampling.min_p or 0 for sampling in settings])[:, None]
    top, order = weights.topk(max(counts))
    cut = torch.arange(top.shape[1], device=top.device) >= top_k
    cut |= top.cumsum(-1) - top >= top_p
    cut |= top < top[:, :1] * min_p
    return torch.zeros_like(weights).scatter_(1, order, top.masked_fill_(cut, 0))


def _draw(weights: torch.Tensor, uniforms: list[float]) -> torch.Tensor:
    """Draw a token for each row by inverting its cumulative distribution at the row's random number."""
    # In float32, an unlikely token would add nothing to the sum.
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    thresholds = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
    # A row of NaN finds no token. It gets the last one, whose logprob the gateway then refuses.
    return torch.searchsorted(cumulative, thresholds, right=True).clamp_(max=weights.shape[1] - 1)


class Grammars:
    """This compiles requests' JSON schemas into llguidance matchers for one tokenizer."""

    def __init__(self, tokenizer: Any, logit_count: int) -> None:
        self._tokenizer = tokenizer
        self._logit_count = logit_count

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        source = self._tokenizer.backend_tokenizer.to_str()
        size = max(self._logit_count, len(self._tokenizer))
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
