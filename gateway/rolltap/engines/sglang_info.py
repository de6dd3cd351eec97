"""This module reads how an SGLang server was started, and works out what that means for training."""

from msgspec import Struct

from rolltap.engines.base import SeedSupport
from rolltap.engines.http import ServedModels
from rolltap.engines.policy import FIRST_VERSION, Holdings


class ModelInfo(Struct):
    """This is the answer of `/model_info`. A weight update changes its path, name and version."""

    has_image_understanding: bool = True
    model_path: str | None = None
    tokenizer_path: str | None = None
    model_type: str | None = None
    served_model_name: str | None = None
    weight_version: str | int | None = None


class ServerInfo(Struct):
    """This is the answer of `/server_info`. A router's answer has none of these fields."""

    version: str | None = None
    model_path: str | None = None
    served_model_name: str | None = None
    context_length: int | None = None
    max_req_len: int | None = None
    max_req_input_len: int | None = None
    weight_version: str | int | None = None
    dp_size: int = 1
    attn_dp_size: int = 1
    skip_tokenizer_init: bool = False
    enable_deterministic_inference: bool = False
    disaggregation_mode: str | None = None
    speculative_algorithm: str | None = None
    speculative_accept_threshold_single: float = 1
    speculative_accept_threshold_acc: float = 1
    enable_lora: bool | None = None
    max_lora_rank: int | None = None
    sampling_mask_max_tokens: int | None = None
    incremental_streaming_output: bool = False

    @property
    def known(self) -> bool:
        """Return whether a server answered, as opposed to a router."""
        return bool(self.version or self.context_length or self.max_req_input_len)

    @property
    def before_1_0(self) -> bool:
        return (self.version or "").startswith("0.")

    @property
    def ranks(self) -> int:
        return self.dp_size * self.attn_dp_size

    @property
    def window(self) -> int | None:
        # Without `max_req_len`, the scheduler cuts a request four tokens past its prompt limit.
        longest = self.max_req_len or (self.max_req_input_len and self.max_req_input_len + 4)
        return min(filter(None, (longest, self.context_length)), default=None)

    @property
    def max_prompt(self) -> int | None:
        if self.max_req_input_len and not self.max_req_len:
            # These releases refuse a prompt of exactly that length.
            return self.max_req_input_len - 1
        return self.max_req_input_len

    @property
    def seeds(self) -> SeedSupport:
        if not self.known:
            return "unknown"
        if self.enable_deterministic_inference:
            return "required"
        return "ignored" if self.before_1_0 or self.speculative_algorithm else "applied"

    @property
    def mask_top_k(self) -> int | None:
        """Return the largest top-k to ask for masks with, or None if this server cannot return them."""
        # Most kinds of speculation refuse masks, and so does a disaggregated server by default.
        if self.speculative_algorithm or self.disaggregation_mode in ("prefill", "decode"):
            return None
        # Tokens that tie with the last of the top k are kept too, and a mask over the limit is an abort.
        return (self.sampling_mask_max_tokens or 0) // 2 or None

    def fault(self) -> str | None:
        """Return why this server's samples cannot be trained on, or None if they can."""
        algorithm = self.speculative_algorithm
        if algorithm == "UNO" or (algorithm == "DFLASH" and self.before_1_0):
            return f"returns no logprobs with {algorithm} speculation. Choose another --speculative-algorithm"
        thresholds = (self.speculative_accept_threshold_single, self.speculative_accept_threshold_acc)
        if algorithm and min(thresholds) < 1:
            return (
                "accepts draft tokens that the policy did not sample. "
                "Leave its --speculative-accept-threshold-single and -acc at 1"
            )
        return None


def holdings_of(server: ServerInfo, model: ModelInfo, served: ServedModels) -> Holdings:
    """Combine what SGLang's three routes report about its weights."""
    # From 1.0, `/server_info` keeps its values from start-up. Otherwise only the tokenizer's path does.
    keeps_start = server.known and not server.before_1_0
    # An update from disk also renames the model to its path, which --tokenizer-path alone does not.
    is_named_by_path = model.served_model_name in (None, model.model_path)
    first_path = server.model_path if keeps_start else model.tokenizer_path if is_named_by_path else None
    first_version = server.weight_version if keeps_start else None
    version = server.weight_version if model.weight_version is None else model.weight_version
    names = (*served.base_names, model.served_model_name, server.served_model_name)
    return Holdings(
        list(dict.fromkeys(filter(None, names))),
        model.model_path,
        served.adapters if server.known else None,
        version=None if version is None else str(version),
        first_version=FIRST_VERSION if first_version is None else str(first_version),
        reloaded=bool(first_path and model.model_path and first_path != model.model_path),
        model_type=model.model_type,
    )
