"""What SGLang says of how it was started, and what follows from that for training."""

from msgspec import Struct

from rolltap.engines.base import SeedSupport


class ModelInfo(Struct):
    has_image_understanding: bool = True
    served_model_name: str | None = None
    weight_version: str | int | None = None


class ServerInfo(Struct):
    """`/server_info`. A router has none of these fields."""

    version: str | None = None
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

    @property
    def known(self) -> bool:
        """Whether a server answered, and not a router."""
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

    def fault(self) -> str | None:
        """Why nothing that this server samples can be trained on."""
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
