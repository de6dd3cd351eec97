"""Tells whether two starts are the same run, by the tasks, the settings and the user's code."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterable
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import msgspec
from msgspec import Struct

from rolltap.config import DEFAULT_TIMEOUT
from rolltap.errors import SetupError
from rolltap.rollouts.agents.keys import is_function, load_agent
from rolltap.rollouts.agents.tools.mcp_config import McpConfig
from rolltap.tasks.task import Task, set_weights
from rolltap.utils.plugins import FunctionSpec, is_file_spec, load_module, load_object, script_of
from rolltap.utils.settings import Setting
from rolltap.utils.user_modules import is_current, users_file
from rolltap.utils.weights import unweighted

# These are parts only of the runs that use them, so that other runs keep the identity that is stored.
_OPTIONAL = ("--tools", "--user-model", "--curriculum", "the sets' weights")


class Identity(Struct, tag="run", omit_defaults=True):
    # Each thing that decides the run's results has a digest here. The oldest stored runs have none.
    parts: dict[str, str] = {}
    # This is False if no file is known to hold a function's code. Such a run resumes only by its name.
    is_complete: bool = True

    @property
    def is_training(self) -> bool:
        return "--backend" in self.parts

    def changes_from(self, earlier: "Identity") -> list[str]:
        parts = earlier.migrated_parts()
        # Release 0.1 logged its default loss as if it had been chosen. Such a run goes on with today's.
        losses = (parts.get("--loss"), self.parts.get("--loss"))
        if "--policy-name" not in earlier.parts and losses == (_digest("ppo"), _digest("tis")):
            del parts["--loss"]
        changed = [name for name, digest in self.parts.items() if parts.get(name, digest) != digest]
        return changed + [name for name in _OPTIONAL if parts and (name in parts) != (name in self.parts)]

    def require_same(self, earlier: "Identity", run_id: str) -> None:
        if changes := self.changes_from(earlier):
            raise SetupError(
                f"The run {run_id} differs in {', '.join(changes)}, and the results would mix. "
                "Undo that, or choose another --run-id."
            )

    def migrated_parts(self) -> dict[str, str]:
        """Return the parts in today's form. Release 0.1 recorded some defaults that are now unset."""
        # A run from before this flag had none, and must not resume with one.
        parts = {"--chat-template-kwargs": _digest(None)} | self.parts if self.parts else {}
        if "--policy-name" in parts:
            return parts
        defaults: dict[str, object] = {"--failure-reward": 0.0, "--timeout": DEFAULT_TIMEOUT}
        # Only training still appends by default.
        defaults |= {"--history": "append"} if self.is_training else {}
        unset = [name for name, value in defaults.items() if self.parts.get(name) == _digest(value)]
        return parts | dict.fromkeys(unset, _digest(None))


class _Code(NamedTuple):
    # This is None if no file holds the code.
    digest: str | None
    # This is False if the code that runs may not be the code in the files.
    is_current: bool


def identify(tasks: list[Task], settings: Iterable[Setting]) -> Identity:
    """Return an identity with a part for the tasks, and for each setting that can change a result."""
    parts = {"the tasks": _digest([(task.id, task.fields) for task in tasks])}
    used_code: list[_Code] = []
    if weights := set_weights(tasks):
        parts["the sets' weights"] = _digest(weights)
    for setting in settings:
        name, _, value, definition = setting
        if definition.may_change or (f"--{setting.flag}" in _OPTIONAL and not value):
            continue
        if value and definition.refers_to == "path":
            if not Path(value).is_file():
                parts[f"the place of --{setting.flag}"] = _digest(
                    value if "://" in value else Path(value).absolute()
                )
            value = Path(value).read_bytes() if Path(value).is_file() else None
        specs = unweighted(value) if name == "evaluator" else [value]
        if name == "evaluator" and len(value) < 2:
            # Stored runs have the digest of a lone evaluator's name, and not of a list.
            value = value[0] if value else None
        parts[f"--{setting.flag}"] = _digest(value)
        if definition.refers_to == "code":
            functions = [_function_code(name, spec) for spec in specs if spec and is_function(spec)]
            used_code += functions
            if digests := [code.digest for code in functions if code.digest]:
                digest = digests[0] if len(digests) == 1 else _digest(digests)
                parts[f"the {name.replace('_', ' ')}'s code"] = digest
        if value and definition.refers_to == "tools":
            tools = list(map(_tools_code, value))
            used_code += tools
            parts["the tools"] = _digest([code.digest for code in tools])
            configs = [McpConfig(spec) for spec in value if spec.endswith(".json")]
            if variables := [used for config in configs if (used := config.variables())]:
                parts["the tools' variables"] = _digest(variables)
        if value and definition.refers_to == "command" and (script := script_of(value)):
            parts["the agent's code"] = _digest(Path(script).read_bytes())
    return Identity(parts, all(code.is_current for code in used_code))


def _function_code(setting: str, spec: str) -> _Code:
    if isinstance(spec, FunctionSpec) and not spec.is_in_a_file:
        return _Code(None, False)
    (load_agent if setting == "agent" else load_object)(spec)
    return _module_code(spec.rpartition(":")[0])


def _tools_code(spec: str) -> _Code:
    if isinstance(spec, FunctionSpec):
        return _function_code("tools", spec)
    if spec.endswith(".json"):
        config = McpConfig(spec)
        return _Code(_digest([config.servers, [script.read_bytes() for script in config.scripts()]]), True)
    source = spec if is_file_spec(spec) else spec.rpartition(":")[0]
    load_module(source)
    return _module_code(source)


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted", enc_hook=str)).hexdigest()


def _module_code(source: str) -> _Code:
    """Digest a module and the user's modules that it imports at its top, without comments and layout."""
    modules = [sys.modules[Path(source).stem if source.endswith(".py") else source]]
    trees = {}
    are_current = True
    for module in modules:
        path = Path(module.__file__ or "")
        if module.__name__ not in trees and path.suffix == ".py" and path.is_file():
            tree = ast.parse(path.read_bytes())
            trees[module.__name__] = ast.dump(tree)
            are_current &= is_current(module, path)
            modules += filter(users_file, _imported(module, tree))
    return _Code(_digest(trees), are_current)


def _imported(module: ModuleType, tree: ast.Module) -> list[ModuleType]:
    names = []
    # A module that loads its contents lazily, such as `trl.rewards`, has only its spec.
    package = module.__spec__.parent if module.__spec__ else module.__package__
    for node in tree.body:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            names += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return [sys.modules[name] for name in names if inspect.ismodule(sys.modules.get(name))]
