"""This module finds the user's model among an engine's weights, or explains why it is not there."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from cachetools import LRUCache

from rolltap.engines import model_files
from rolltap.engines.model_files import Likeness
from rolltap.errors import EngineError
from rolltap.utils.adapters import base_model, is_adapter

# SGLang and vLLM give this version to the weights that they started with.
FIRST_VERSION = "default"
# This begins the name of every adapter that Rolltap loads.
_OWN_PREFIX = "rolltap-"
RELEASE_PREFIX = f"{_OWN_PREFIX}release-"
# Rolltap names an adapter that it loads by its content, so new weights in an old folder get a new name.
_LOADED_PREFIX = f"{_OWN_PREFIX}adapter-"
_MOST_COMPARISONS = 256

# This takes an adapter's name and folder, and returns the engine's objection, or None on success.
LoadAdapter = Callable[[str, str], Awaitable[str | None]]


@dataclass(frozen=True)
class NamedPolicy:
    """This holds the values of --model and --engine-model, with which the user names the policy."""

    model: str = ""
    served_name: str | None = None


# This stands for whichever model the engine samples by default.
UNNAMED = NamedPolicy()


@dataclass(frozen=True)
class Holdings:
    """Holdings are the base weights and the adapters that an engine reports."""

    # The base model's names, and the folder or hub name that it was loaded from.
    names: list[str]
    path: str | None
    # Each adapter's path, by its name. This is None behind a router, which does not list adapters.
    adapters: dict[str, str | None] | None
    version: str | None = None
    first_version: str = FIRST_VERSION
    # Whether the engine has loaded another path since it started.
    reloaded: bool = False
    model_type: str | None = None

    @property
    def source(self) -> str | None:
        """Return the folder or hub name of the base weights. A served name with a slash counts as one."""
        return self.path or next((name for name in self.names if "/" in name), None)

    @property
    def updated(self) -> bool:
        """Return whether the base weights have changed since the engine started."""
        return self.reloaded or self.version not in (None, self.first_version)


@dataclass(frozen=True)
class ServedPolicy:
    """This says which weights an engine will sample. The fields other than `adapter` go into `EngineInfo`."""

    adapter: str | None
    name: str | None
    mismatch: str | None
    warnings: tuple[str, ...]


class PolicyFinder:
    """A finder looks for the policy on one engine, and loads the policy's adapter if it is missing."""

    def __init__(self, policy: NamedPolicy, engine: str, load_adapter: LoadAdapter, lora_flags: str) -> None:
        """Set up the search. `lora_flags` says how to start this engine with the adapter in `{folder}`."""
        self._policy = policy
        self._engine = engine
        self._load_adapter = load_adapter
        self._lora_flags = lora_flags
        names_adapter = bool(policy.model) and is_adapter(policy.model)
        self._adapter_folder = str(Path(policy.model).absolute()) if names_adapter else None
        self._base = base_model(policy.model) if names_adapter else policy.model
        self._fix = f"Restart it with {self._base}, or give --model the model that it holds."
        self._loaded_name: str | None = None
        # A weight update renames SGLang's base model, and --engine-model must go on meaning it.
        self._names_base = False
        self._comparisons: LRUCache[tuple[str, str, str | None], Likeness] = LRUCache(_MOST_COMPARISONS)

    async def find(self, holdings: Holdings) -> ServedPolicy:
        """Choose or load the adapter, if any. Raise EngineError if no command can use this engine."""
        self._names_base |= self._policy.served_name in holdings.names
        mismatch = None
        if self._base:
            mismatch = await self._source_mismatch(holdings) or self._version_mismatch(holdings)
        base_name = holdings.source or next(iter(holdings.names), None)
        if adapter := await self._choose_adapter(holdings):
            return ServedPolicy(
                adapter, adapter, mismatch or await self._adapter_mismatch(adapter, holdings), ()
            )
        return ServedPolicy(None, base_name, mismatch, self._unused_adapters(holdings))

    async def _source_mismatch(self, holdings: Holdings) -> str | None:
        """Check where the engine's base weights came from. Return a message if they may be the wrong ones."""
        source = holdings.source
        if source is None:
            return None
        likeness = await self._compare(self._base, source, holdings)
        if likeness == "other model":
            raise EngineError(f"{self._engine} serves {source}, which is not {self._base}. {self._fix}")
        if self._adapter_folder and self._names_base:
            if likeness == "same":
                raise EngineError(
                    f"{self._policy.served_name!r} on {self._engine} is {source}, without the adapter "
                    f"{self._policy.model}. Leave out --engine-model, or give it the adapter's name."
                )
            # The user says that the adapter is merged into these weights, which no file can show.
            likeness = "unknown"
        if likeness == "other weights":
            return f"{self._engine} holds {source}, whose weights are not those of {self._base}. {self._fix}"
        return None if likeness == "same" else await self._unproven_mismatch(source, holdings)

    async def _unproven_mismatch(self, source: str, holdings: Holdings) -> str | None:
        """Compare by the names that the engine and the user give, when the files cannot settle it."""
        served_name = self._policy.served_name
        if holdings.reloaded:
            # A name from before the reload says nothing about the current weights.
            replaced = f"{self._engine} has had its weights replaced by those of {source}. {self._fix}"
            return None if served_name == source else replaced
        if served_name or self._base in holdings.names:
            return None
        claim = f"If it is a copy, start it with --served-model-name {self._base}"
        if holdings.names and not self._adapter_folder:
            claim += f", or pass --engine-model {holdings.names[0]}"
        family = await asyncio.to_thread(model_files.model_type, self._base)
        if (family and holdings.model_type not in (None, family)) or model_files.is_hub_name(source):
            raise EngineError(f"{self._engine} serves {source}, and not {self._base}. {self._fix} {claim}.")
        return f"{self._engine} serves {source}, which may not be {self._base}. {self._fix} {claim}."

    def _version_mismatch(self, holdings: Holdings) -> str | None:
        """Return a message if a trainer has sent new weights, which leaves the engine's path unchanged."""
        if holdings.reloaded or not holdings.updated:
            return None
        return (
            f"{self._engine} has had its weights updated to version {holdings.version}, so they are no "
            f"longer those of {self._base}. Restart it with the weights that you mean, given as --model."
        )

    async def _choose_adapter(self, holdings: Holdings) -> str | None:
        """Return the engine's name for the adapter to sample, or None to sample the base model."""
        served_name = self._policy.served_name
        if served_name is None:
            return await self._find_or_load(self._adapter_folder, holdings) if self._adapter_folder else None
        if self._names_base:
            return None
        names = [*holdings.names, *(holdings.adapters or ())]
        if holdings.adapters is not None and names and served_name not in names:
            raise EngineError(
                f"{self._engine} does not serve {served_name!r}. Load it, or choose --engine-model from: "
                f"{', '.join(names)}."
            )
        return served_name

    async def _find_or_load(self, folder: str, holdings: Holdings) -> str:
        if holdings.adapters is None:
            raise EngineError(
                f"{self._policy.model} is an adapter, and {self._engine} is a router, which lists none. Load "
                "it on every worker and pass its name as --engine-model, or give each worker as an --engine."
            )
        for name, path in holdings.adapters.items():
            if not path or name.startswith(_OWN_PREFIX):
                continue
            if await self._compare(folder, path, holdings) == "same":
                return name
        name = self._loaded_name = self._loaded_name or await self._name_by_content(folder)
        if name not in holdings.adapters and (objection := await self._load_adapter(name, folder)):
            flags = self._lora_flags.format(folder=folder)
            others = ", ".join(holdings.adapters)
            claim = f" If it has a copy, choose --engine-model from: {others}." if others else ""
            raise EngineError(
                f"{self._engine} lacks the adapter {self._policy.model}, and did not load it ({objection}). "
                f"Start it, as a user who can read that folder, with {flags}.{claim}"
            )
        return name

    async def _name_by_content(self, folder: str) -> str:
        try:
            return _LOADED_PREFIX + (await asyncio.to_thread(model_files.adapter_digest, folder))[:16]
        except OSError as error:
            raise EngineError(f"Cannot read the adapter {folder}: {error}. Check --model.") from None

    async def _adapter_mismatch(self, adapter: str, holdings: Holdings) -> str | None:
        """Return a message if the adapter that --engine-model names is not the one that --model names."""
        path = (holdings.adapters or {}).get(adapter)
        if not (path and self._adapter_folder and self._policy.served_name):
            return None
        if await self._compare(self._adapter_folder, path, holdings) != "other weights":
            return None
        return (
            f"The adapter {adapter!r} on {self._engine} is {path}, whose weights are not those of "
            f"{self._policy.model}. Leave out --engine-model, or give --model that folder."
        )

    def _unused_adapters(self, holdings: Holdings) -> tuple[str, ...]:
        """Return a warning if the engine has adapters and the user has named none of them."""
        names = [name for name in holdings.adapters or () if not name.startswith(_OWN_PREFIX)]
        if not names or self._policy.served_name:
            return ()
        return (
            f"{self._engine} has the adapters {', '.join(names)}, and the base model is sampled. "
            "To sample one, give its folder as --model, or its name as --engine-model.",
        )

    async def _compare(self, named: str, served: str, holdings: Holdings) -> Likeness:
        """Compare two models once for each version of the weights, since readiness is checked often."""
        key = (named, served, holdings.version)
        if key not in self._comparisons:
            self._comparisons[key] = await asyncio.to_thread(model_files.compare, named, served)
        return self._comparisons[key]
