"""This module reads SGLang's replies and stream events, and checks them against the request."""

from contextlib import suppress
from typing import Generic, Literal, TypeVar

import msgspec
import numpy as np
import pybase64
from msgspec import Raw, Struct

from rolltap.engines.base import Chunk, Generation
from rolltap.engines.http import Failure
from rolltap.sampling import Alternatives, SamplingMask, VersionSpan

T = TypeVar("T")
_EMPTY = Raw(b"[]")
# No sampled text can spell this, since JSON escapes the quotes within a string.
_ROUTING_KEY = b'"routed_experts":"'


class _Logprob(Struct, array_like=True, gc=False):
    value: float
    token_id: int


class _Finish(Struct):
    type: Literal["stop", "length", "abort"]
    message: str | None = None
    status_code: int | None = None


class _Meta(Struct):
    completion_tokens: int | None = None
    prompt_tokens: int | None = None
    finish_reason: _Finish | None = None
    output_token_logprobs: Raw = _EMPTY
    output_top_logprobs: Raw = _EMPTY
    output_token_sampling_mask: Raw = _EMPTY
    output_token_sampling_logprobs: Raw = _EMPTY
    weight_version: str | int | None = None
    weight_versions: list[VersionSpan] | None = None
    # int32, which is base64 in JSON.
    routed_experts: bytes | None = None


class Output(Struct):
    output_ids: Raw = _EMPTY
    prompt_token_ids: Raw = _EMPTY
    meta_info: _Meta | None = None
    error: Failure | None = None

    def failure(self) -> Failure | None:
        """Return the failure that this output reports, if any.

        The scheduler's refusals are aborts with a status.
        """
        finish = self.meta_info and self.meta_info.finish_reason
        if finish and finish.type == "abort" and finish.status_code:
            return Failure(finish.message or "", finish.status_code)
        return self.error


_OUTPUT = msgspec.json.Decoder(Output)
_IDS = msgspec.json.Decoder(list[int])
_LOGPROBS = msgspec.json.Decoder(list[_Logprob])
_TOP = msgspec.json.Decoder(list[list[_Logprob]])
_MASK_IDS = msgspec.json.Decoder(list[list[int]])
_MASK_LOGPROBS = msgspec.json.Decoder(list[float])


def decode_output(data: bytes) -> Output:
    """Decode a reply or an event. Its routing can be megabytes, so that is cut out for a faster decoder."""
    if (key := data.find(_ROUTING_KEY)) >= 0:
        start = key + len(_ROUTING_KEY)
        end = data.find(b'"', start)
        # msgspec reads what this cannot, such as an escaped slash, or says what is wrong with it.
        with suppress(ValueError):
            output = _OUTPUT.decode(data[:start] + data[end:])
            if output.meta_info and output.meta_info.routed_experts == b"":
                output.meta_info.routed_experts = pybase64.b64decode(
                    memoryview(data)[start:end], validate=True
                )
                return output
    return _OUTPUT.decode(data)


class _Column(Generic[T]):
    """This reads one list field across a stream's events.

    SGLang repeats the whole list in each event, unless it was started with a flag.
    """

    def __init__(self, decoder: msgspec.json.Decoder[list[T]]) -> None:
        self._decode = decoder.decode
        self._previous = b""
        self.repeats = False

    def fresh(self, raw: Raw, count: int | None) -> list[T]:
        """Return the new items, of which `count` are expected. A repeated prefix is not decoded again."""
        text = bytes(raw)
        previous = self._previous
        self._previous = text[:-1]
        if len(previous) > 1 and text.startswith(previous) and text[len(previous)] in b",]":
            items = self._decode(b"[" + text[len(previous) :].removeprefix(b","))
            # A delta can begin like the one before it by chance; then the count does not fit.
            if len(items) == count:
                self.repeats = True
                return items
        return self._decode(text)


class ReplyReader:
    """A reader turns one generation's outputs into chunks. It raises ValueError for an unrecordable one."""

    def __init__(self, generation: Generation, version: str | None, routing_width: int | None) -> None:
        """Start reading, with the weight version that the engine had before the request.

        Without `routing_width`, all the expert routing is read as one row.
        """
        self._generation = generation
        self._routing_width = routing_width
        self._ids = _Column(_IDS)
        self._logprobs = _Column(_LOGPROBS)
        self._top = _Column(_TOP)
        self._mask_ids = _Column(_MASK_IDS)
        self._mask_logprobs = _Column(_MASK_LOGPROBS)
        self._count = 0
        self._spans: list[VersionSpan] = []
        self.version = version
        self.has_spans = False

    @property
    def cumulative(self) -> bool:
        """Return whether each event has turned out to repeat all the earlier ones."""
        return self._logprobs.repeats

    def read(self, output: Output) -> Chunk:
        if (meta := output.meta_info) is None:
            raise ValueError("it has no `meta_info`")
        self._check_prompt(output, meta)
        finish = meta.finish_reason.type if meta.finish_reason else None
        ids, logprobs, alternatives = self._tokens(output, meta, aborted=finish == "abort")
        versions = self._versions(meta, len(ids))
        masks = self._masks(meta, len(ids)) if self._generation.wants_masks else []
        self._count += len(ids)
        return Chunk(ids, logprobs, alternatives, finish, versions, self._experts(meta), masks)

    def _tokens(
        self, output: Output, meta: _Meta, *, aborted: bool
    ) -> tuple[list[int], list[float], list[Alternatives]]:
        total = meta.completion_tokens
        expected = None if total is None else total - self._count
        ids = self._ids.fresh(output.output_ids, expected)
        try:
            entries = self._logprobs.fresh(meta.output_token_logprobs, expected)
        except msgspec.ValidationError as error:
            raise ValueError(f"its logprobs are missing or not numbers ({error})") from None
        top = self._top.fresh(meta.output_top_logprobs, expected) if self._generation.alternatives else []
        if aborted and total:
            # A request that is aborted while retracted repeats its last ID alone, with all its logprobs.
            all_entries = _LOGPROBS.decode(meta.output_token_logprobs)
            if len(all_entries) == total and _IDS.decode(output.output_ids) == [all_entries[-1].token_id]:
                entries = all_entries[self._count :]
                ids = [entry.token_id for entry in entries]
                top = top[len(top) - len(entries) :]
        if len(ids) != expected and (expected is not None or self._generation.stream):
            raise ValueError(f"its token IDs do not add up to `completion_tokens` ({total})")
        if [entry.token_id for entry in entries] != ids:
            raise ValueError("its logprobs are missing, or do not line up with its token IDs")
        alternatives = [[(entry.token_id, entry.value) for entry in row] for row in top]
        return ids, [entry.value for entry in entries], alternatives

    def _masks(self, meta: _Meta, new_tokens: int) -> list[SamplingMask]:
        """Return the new tokens' masks, or none if they are unreadable. The reply can do without them."""
        try:
            ids = self._mask_ids.fresh(meta.output_token_sampling_mask, new_tokens)
            logprobs = self._mask_logprobs.fresh(meta.output_token_sampling_logprobs, new_tokens)
        except msgspec.ValidationError:
            return []
        if len(ids) != len(logprobs) or len(ids) not in (new_tokens, self._count + new_tokens):
            return []
        # A request that is aborted while retracted repeats all its masks.
        start = len(ids) - new_tokens
        return list(map(SamplingMask, ids[start:], logprobs[start:]))

    def _versions(self, meta: _Meta, new_tokens: int) -> list[VersionSpan]:
        previous = self.version
        self.version = None if meta.weight_version is None else str(meta.weight_version)
        if meta.weight_versions:
            self.has_spans = True
            return meta.weight_versions
        # The reply names only the current version. It applies if unchanged, or to a lone first token.
        if new_tokens and (self.version == previous or self._count + new_tokens == 1):
            spans = self._spans
            start = self._count
            if spans and (spans[-1].end, spans[-1].version) == (start, self.version):
                start = spans[-1].start
                spans = spans[:-1]
            self._spans = [*spans, VersionSpan(start, self._count + new_tokens, self.version)]
        return self._spans

    def _experts(self, meta: _Meta) -> np.ndarray | None:
        if not meta.routed_experts:
            return None
        values = np.frombuffer(meta.routed_experts, "<i4")
        width = self._routing_width or len(values)
        if len(values) % width:
            raise ValueError(f"its expert routing does not fit {width} experts a token")
        return values.reshape(-1, width)

    def _check_prompt(self, output: Output, meta: _Meta) -> None:
        length = len(self._generation.prompt)
        if self._generation.images and not self._count:
            self._check_expansion(output, meta)
        if meta.prompt_tokens not in (None, length):
            raise ValueError(f"it read {meta.prompt_tokens} of the {length} prompt tokens")

    def _check_expansion(self, output: Output, meta: _Meta) -> None:
        """Check the prompt that SGLang rebuilt to place the images. Older releases report only its length."""
        prompt = self._generation.prompt
        rebuilt = _IDS.decode(output.prompt_token_ids)
        length = len(rebuilt) or meta.prompt_tokens
        # A request that is aborted in the queue has read nothing.
        if length is None and not meta.completion_tokens:
            return
        if length != len(prompt):
            raise ValueError(
                f"with its images the prompt has {len(prompt)} tokens, and it read {length}. "
                "Give it the same model and processor settings as the gateway"
            )
        if rebuilt and not np.array_equal(rebuilt, prompt):
            raise ValueError("it changed the prompt's token IDs while it placed the images")
        if not rebuilt and self._generation.detokenize:
            raise ValueError(
                "it does not say which token IDs it made of the prompt. Upgrade it, and call it "
                "without sglang-router, which drops the field that asks for them"
            )
