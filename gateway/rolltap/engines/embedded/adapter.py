"""This module adds an adapter to a model with PEFT, and saves or merges it with all that it holds."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, load_peft_weights
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from rolltap.errors import SetupError
from rolltap.templates.loading import transformers_tokenizer
from rolltap.utils.adapters import base_model, merge_command, weights_file

Weights = dict[str, torch.Tensor]

# PEFT's files put this before the model's own name for a weight.
_PREFIX = "base_model.model."
# PEFT's wrappers put these between a layer's name and its weight's.
_WRAPPERS = r"((base_layer|original_module|modules_to_save|token_adapter)\.)*"


class Adapter:
    """An adapter changes its model in place. Weights go by the names that the changed model gives them."""

    def __init__(self, model: Any) -> None:
        """Record the base model's tensors, before `create` or `load` adds the adapter."""
        self._model = model
        self._wrapper: Any = None
        self._folder = ""
        self._head = model.get_output_embeddings()
        self._is_tied = self._head.weight is model.get_input_embeddings().weight
        self._base_tensors = set(model.state_dict(keep_vars=True).values())
        # Besides its own weights, an adapter's file may replace any of the base's.
        self._from_file: Weights = {}
        self._base_names: set[str] = set()
        # A tied weight has several names, and is trained under the first.
        self._trained_as: dict[str, str] = {}

    @classmethod
    def create(cls, model: Any, config: LoraConfig) -> "Adapter":
        adapter = cls(model)
        adapter._wrapper = get_peft_model(model, config)
        _compute_as_base(model)
        return adapter

    @classmethod
    def load(cls, model: Any, folder: str, *, trainable: bool = False) -> "Adapter":
        """Add a saved adapter to a model. Refuse one that would leave any weight at a random value."""
        with _failing_to("load", folder, f"Check that it is complete, and made for {base_model(folder)}."):
            new_tokens = _fit_vocabulary(model, folder)
            adapter = cls(model)
            adapter._folder = folder
            # The hook sees the file's weights after PEFT has given them the model's names.
            with model.register_load_state_dict_pre_hook(adapter._note_file):
                adapter._wrapper = PeftModel.from_pretrained(
                    model, folder, is_trainable=trainable, torch_device="cpu"
                )
            if Path(folder, "generation_config.json").is_file():
                model.generation_config = GenerationConfig.from_pretrained(folder)
        adapter._check_complete()
        adapter._check_embedded(new_tokens)
        if trainable and getattr(adapter._wrapper.active_peft_config, "target_modules_to_tie", None):
            raise SetupError(
                f"{folder} ties the LoRA of its head to that of its embeddings, which training would not "
                f"keep. Pass --lora-rank 0, or start from its merged weights: {merge_command(folder)}"
            )
        if trainable:
            _compute_as_base(model)
        return adapter

    def prepare_training(self) -> bool:
        """Put the trained weights in float32, note what `save` needs, and say whether to use autocast.

        PEFT leaves biases and `modules_to_save` in the base's 16 bits, which would round updates away.
        """
        widened = False
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad:
                # The file's copy has not been rounded, and from here on it is out of date.
                exact = self._from_file.pop(name, parameter.data)
                if parameter.dtype != torch.float32:
                    parameter.data = exact.to(torch.float32, copy=True)
                    widened = True
        # The remaining weights may be mapped from a file that the run's result will overwrite.
        self._from_file = {name: value.clone() for name, value in self._from_file.items()}
        # Sharding replaces the parameters, so their names are noted now.
        tensors = self._model.state_dict(keep_vars=True)
        self._base_names = {name for name, tensor in tensors.items() if tensor in self._base_tensors}
        first_names = {parameter: name for name, parameter in self._model.named_parameters()}
        self._trained_as = {
            name: first_names[tensor] for name, tensor in tensors.items() if tensor.requires_grad
        }
        self._base_tensors.clear()
        return widened

    def save(self, trained: Weights, folder: Path) -> None:
        """Write the trained weights, and everything else that the adapter came with."""
        weights = self._from_file | {name: trained[source] for name, source in self._trained_as.items()}
        prefixed = {_PREFIX + name: value for name, value in weights.items()}
        self._wrapper.save_pretrained(folder, state_dict=prefixed, save_embedding_layers=False)
        self._model.generation_config.save_pretrained(folder)
        # PEFT loads any of the base's weights from the file, but chooses for itself which to write.
        if replaced := self._base_names & weights.keys():
            path = weights_file(str(folder))
            copies = {_PREFIX + name: weights[name].cpu().contiguous().clone() for name in replaced}
            saved = {name: value.clone() for name, value in load_file(path).items()}
            save_file(saved | copies, path, metadata={"format": "pt"})

    def read(self, folder: Path) -> Weights:
        """Return the weights that `save` wrote for a plain LoRA, by their names in the model."""
        saved = load_file(weights_file(str(folder)))
        names = {_PREFIX + name.replace(".default.", "."): name for name in self._trained_as.values()}
        return {names.get(key, key): value for key, value in saved.items()}

    def merge(self) -> None:
        """Put the adapter's change into the model's own weights, and remove its layers."""
        model = self._model
        if self._is_tied:
            # A change to the head must not reach the embeddings, nor the other way round.
            self._head.weight = torch.nn.Parameter(self._head.weight.detach().clone(), requires_grad=False)
            _record_tying(model, False)
        with _failing_to("merge", self._folder, "Use it unmerged, as --model on the embedded engine."):
            self._wrapper.merge_and_unload()
            for name, module in model.named_modules():
                if isinstance(module, BaseTunerLayer):
                    raise ValueError(f"{name} is adapted twice, and PEFT merges only one of the changes.")
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        if self._is_tied and torch.equal(embeddings.weight, head.weight):
            head.weight = embeddings.weight
            _record_tying(model, True)

    def _note_file(self, _model: object, weights: Weights, prefix: str, *_: object) -> None:
        """Keep the weights that PEFT is about to load. This is a hook of `load_state_dict`."""
        self._from_file = {name.removeprefix(prefix): value for name, value in weights.items()}

    def _check_complete(self) -> None:
        """Refuse what PEFT only warns of: layers that get no weights, and weights that have no layer."""
        tensors = self._model.state_dict(keep_vars=True)
        filled = self._base_tensors | {tensors[name] for name in self._from_file if name in tensors}
        unfilled = [name for name, parameter in self._model.named_parameters() if parameter not in filled]
        # AdaLoRA takes each layer's rank from its config.
        missing = [name for name in unfilled if ".ranknum." not in name]
        tuner_prefix = self._wrapper.base_model.prefix
        unused = [name for name in self._from_file if name not in tensors and tuner_prefix in name]
        if missing or unused:
            problem = f"has no weights for {missing[0]}" if missing else f"has no layer for {unused[0]}"
            raise SetupError(
                f"The adapter {self._folder} {problem}, so it would not be the model that was trained. Check "
                f"its target_modules, and that it was made for {base_model(self._folder)} loaded as "
                f"{type(self._model).__name__}. Or merge it where it was trained."
            )
        self._from_file = {name: value for name, value in self._from_file.items() if name in tensors}

    @torch.no_grad()
    def _check_embedded(self, new_tokens: range) -> None:
        """Refuse an adapter that adds tokens without their rows of the embeddings and the head."""
        if not new_tokens:
            return
        embedded = self._model.get_input_embeddings()(torch.tensor([new_tokens]))
        hidden = torch.ones(1, 1, self._head.weight.shape[1], dtype=self._head.weight.dtype)
        if embedded.isnan().any() or self._model.get_output_embeddings()(hidden).isnan().any():
            raise SetupError(
                f"The adapter {self._folder} adds {len(new_tokens)} to its base's tokens, but lacks their "
                "rows of the embeddings or the head, which would be random. Save it again with "
                "save_embedding_layers=True. If it never used them, remove its tokenizer's files."
            )


class _InputPrecisionLinear(torch.nn.Linear):
    """This layer computes in its input's precision, while its weight and gradient keep their own."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias.to(inputs.dtype)
        return torch.nn.functional.linear(inputs, self.weight.to(inputs.dtype), bias)


def _compute_as_base(model: Any) -> None:
    """Have each plain LoRA compute in its base's precision, as a server's does.

    PEFT would keep a float32 copy of each layer's input for the backward pass. Autocast would avoid that,
    but would also narrow what a model computes in float32 on purpose, such as a recurrent state.
    """
    for layer in model.modules():
        if isinstance(layer, lora.Linear) and not layer.lora_variant:
            layer.cast_input_dtype_enabled = False
            for matrix in (*layer.lora_A.values(), *layer.lora_B.values()):
                matrix.__class__ = _InputPrecisionLinear


@torch.no_grad()
def _fit_vocabulary(model: Any, folder: str) -> range:
    """Resize the base to the adapter's vocabulary. Return the new tokens, whose rows are NaN until loaded."""
    base_size = model.get_input_embeddings().weight.shape[0]
    size = _saved_vocabulary_size(model, folder) or base_size
    if Path(folder, "tokenizer_config.json").is_file():
        token_count = len(transformers_tokenizer(folder))
        # Some base models have tokens without a row too, and those are not new.
        if token_count > size and token_count > len(transformers_tokenizer(base_model(folder))):
            size = token_count
    if size != base_size:
        model.resize_token_embeddings(size, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight[base_size:] = torch.nan
    return range(base_size, size)


def _saved_vocabulary_size(model: Any, folder: str) -> int | None:
    """Return the number of rows in the embeddings or the head that the adapter holds, if it holds either."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    names = "|".join(name.rpartition(".")[2] for name, module in model.named_modules() if module in layers)
    # Given no file, PEFT would look for one on the hub.
    weights = load_peft_weights(str(weights_file(folder).parent), device="cpu")
    pattern = rf"\.({names})\.{_WRAPPERS}weight$"
    return next((len(value) for name, value in weights.items() if re.search(pattern, name)), None)


def _record_tying(model: Any, is_tied: bool) -> None:
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied


@contextmanager
def _failing_to(action: str, folder: str, advice: str) -> Iterator[None]:
    """Turn what PEFT and torch raise for an unfit adapter into an error for the user."""
    try:
        yield
    except (
        OSError,
        EOFError,
        ValueError,
        TypeError,
        LookupError,
        RuntimeError,
        SafetensorError,
        UnpicklingError,
    ) as error:
        # torch gives the first mismatch on the second line.
        reason = " ".join(line.strip() for line in str(error).strip().splitlines()[:2])
        raise SetupError(f"Cannot {action} the adapter {folder}. {advice} ({reason})") from None
