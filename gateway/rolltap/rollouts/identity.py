"""Tells whether two starts are the same run, by the tasks, the settings and the user's code."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterable
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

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


def identify(tasks: list[Task], settings: Iterable[Setting]) -> Identity:
    """Return an identity with a part for the tasks, and for each setting that can change a result."""
    identity = Identity({"the tasks": _digest([(task.id, task.fields) for task in tasks])})
    parts = identity.parts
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
            _add_code(identity, name, [spec for spec in specs if spec and is_function(spec)])
        if value and definition.refers_to == "tools":
            parts["the tools"] = _digest([_tools_digest(spec, identity) for spec in value])
        if value and definition.refers_to == "command" and (script := script_of(value)):
            parts["the agent's code"] = _digest(Path(script).read_bytes())
    return identity


def _add_code(identity: Identity, name: str, specs: list[str]) -> None:
    """Add a part for the code of a setting's functions, as far as they are in files."""
    digests = []
    for spec in specs:
        if isinstance(spec, FunctionSpec) and not spec.is_in_a_file:
            identity.is_complete = False
        else:
            (load_agent if name == "agent" else load_object)(spec)
            digests.append(_code_digest(spec.rpartition(":")[0], identity))
    if digests:
        digest = digests[0] if len(digests) == 1 else _digest(digests)
        identity.parts[f"the {name.replace('_', ' ')}'s code"] = digest


def _tools_digest(spec: str, identity: Identity) -> str | None:
    if isinstance(spec, FunctionSpec) and not spec.is_in_a_file:
        identity.is_complete = False
        return None
    if spec.endswith(".json"):
        config = McpConfig(spec)
        return _digest([config.servers, [script.read_bytes() for script in config.scripts()]])
    source = spec if is_file_spec(spec) else spec.rpartition(":")[0]
    if not isinstance(spec, FunctionSpec):
        load_module(source)
    return _code_digest(source, identity)


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted", enc_hook=str)).hexdigest()


def _code_digest(source: str, identity: Identity) -> str:
    """Return a digest of a module, and of the user's modules that it imports at its top.

    Comments and layout do not count. A file that may have been edited since its import makes the identity
    incomplete.
    """
    modules = [sys.modules[Path(source).stem if source.endswith(".py") else source]]
    trees = {}
    for module in modules:
        path = Path(module.__file__ or "")
        if module.__name__ not in trees and path.suffix == ".py" and path.is_file():
            tree = ast.parse(path.read_bytes())
            trees[module.__name__] = ast.dump(tree)
            identity.is_complete &= is_current(module, path)
            modules += filter(users_file, _imported(module, tree))
    return _digest(trees)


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
