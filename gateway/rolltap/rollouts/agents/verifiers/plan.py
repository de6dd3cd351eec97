"""Replaces verifiers' hosted defaults with local ones, and decides what must run in a container."""

import inspect
import logging
import os
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from rolltap.config import UserConfig
from rolltap.errors import SetupError
from rolltap.tasks.verifiers import TaskSpec, as_setup_error, resolve_config
from rolltap.utils.containers import ENGINES, container_engine
from rolltap.utils.json import Json

logger = logging.getLogger("rolltap")

Key = tuple[str | int, ...]

_HOSTED_DOMAINS = ("pinference.ai", "primeintellect.ai")
# A client reads this variable unless it names another. Its key is never sent anywhere.
_DEFAULT_KEY = "PRIME_API_KEY"
# Another model that is silent for this long is down. Otherwise the policy would run out of time.
_READ_SECONDS = 300


class Plan(NamedTuple):
    name: str
    # These are all of the environment's settings, in the form that verifiers validates.
    settings: Json
    # Other models' keys, by variables that verifiers passes to no program since they have API_KEY in them.
    secrets: dict[str, str]
    # The taskset is imported from this folder, unless it is installed.
    folder: str | None
    container_engine: str | None


def needs_image(data: Json) -> bool:
    """Say whether a task asks for something that only a container has."""
    is_restricted = data.get("network_block") or "*" not in data.get("network_allow", "*")
    return bool(data.get("image") or data.get("workdir") or data.get("agent_user") or is_restricted)


def make_plan(spec: TaskSpec, sandbox: str | None, user: UserConfig) -> Plan:
    """Plan the environment of a task. `sandbox` is the value of `--sandbox`."""
    config = resolve_config(spec.settings)
    if user != UserConfig() and "user" in config.agent_harnesses():
        if not (user.user_url and user.user_model):
            raise SetupError("The user of a verifiers environment needs both --user-model and --user-url.")
        client = {"base_url": user.user_url, "api_key_var": user.user_key_env or _DEFAULT_KEY}
        role = spec.settings.get("user", {}) | {"model": user.user_model, "client": client}
        config = resolve_config(spec.settings | {"user": role})
    name = config.taskset.id
    if sandbox not in (None, "local", *ENGINES):
        raise SetupError(
            "A verifiers environment runs on this machine. Pass --sandbox docker, podman or local."
        )
    engines = set()

    def isolated() -> Json:
        if sandbox == "local":
            return {"type": "subprocess"}
        try:
            engine = sandbox or container_engine()
        except SetupError:
            raise SetupError(
                f"{name} may run the model's code, and no container engine answers. Start Docker or Podman, "
                "or pass --sandbox local to run it unisolated."
            ) from None
        engines.add(engine)
        return {"type": engine}

    with as_setup_error(f"The verifiers environment {name} cannot be used"):
        settings = config.model_dump(mode="json")
        _place_roles(config, spec, settings, isolated)
        secrets = _localise(config, spec, settings, isolated)
        _check_pairings(resolve_config(settings))
        return Plan(name, settings, secrets, _import_folder(name), min(engines, default=None))


def _place_roles(config: Any, spec: TaskSpec, settings: Json, isolated: Callable[[], Json]) -> None:
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.runtimes import runtime_is_local
    from verifiers.v1.utils.loaders import default_harness_id, harness_class

    uses_runtime = needs_image(spec.data) or _uses_runtime(config)
    for role, agent in agent_config_fields(config).items():
        harness_id = agent.harness.id if agent.harness else default_harness_id(config.taskset.id)
        if agent.harness is None and harness_id == "bash" and not uses_runtime:
            logger.info("The tasks of %s use no machine, so its %s gets no shell.", config.taskset.id, role)
            harness_id = "null"
            settings[role]["harness"] = {"id": harness_id}
        # A second try would be trained in the same session, with the last one's reward.
        settings[role]["retries"] = {}
        is_container = runtime_is_local(agent.runtime) and agent.runtime.type != "subprocess"
        if is_container or _is_given(spec.settings, (role, "runtime", "type")):
            continue
        harness = harness_class(harness_id)
        if uses_runtime or harness.EXECUTES_CODE or harness.NEEDS_CONTAINER:
            settings[role]["runtime"] = _moved(agent.runtime, isolated())
        else:
            settings[role]["runtime"] = {"type": "subprocess"}


def _uses_runtime(config: Any) -> bool:
    """Say whether a task's own code prepares or reads its machine, and so may run what the model wrote."""
    import verifiers.v1 as vf
    from verifiers.v1.utils.loaders import import_taskset, load_judge, plugged_fn, task_type

    package = import_taskset(config.taskset.id).__name__
    classes = [vf.Task]
    for known in classes:
        classes += known.__subclasses__()
    own = {known for known in classes if f"{known.__module__}.".startswith(f"{package}.")}
    task = config.taskset.task
    functions = [plugged_fn(hook.fn) for hook in (*task.rewards.values(), *task.metrics.values()) if hook.fn]
    functions += [load_judge(judge).score for judge in task.judges]
    for known in own | {task_type(config.taskset.id)}:
        if known.NEEDS_CONTAINER:
            return True
        members = inspect.getmembers(known, inspect.isfunction)
        # `validate` checks a task's own answer, and never runs in a rollout.
        functions += [
            member
            for name, member in members
            if name != "validate" and member is not getattr(vf.Task, name, 0)
        ]
    return any("runtime" in inspect.signature(function).parameters for function in functions)


def _localise(config: Any, spec: TaskSpec, settings: Json, isolated: Callable[[], Json]) -> dict[str, str]:
    """Move hosted runtimes here, refuse hosted models, and return the keys of the other models."""
    from verifiers.v1.clients import BaseClientConfig
    from verifiers.v1.runtimes import E2BConfig, ModalConfig, PrimeConfig

    secrets: dict[str, str] = {}

    def hidden(variable: str) -> str:
        if variable == _DEFAULT_KEY:
            return "ROLLTAP_NO_API_KEY"
        if variable not in os.environ:
            raise SetupError(f"{config.taskset.id} reads another model's key from ${variable}. Export it.")
        secrets[name := f"ROLLTAP_API_KEY_{len(secrets)}"] = os.environ[variable]
        return name

    for key, part in _parts(config):
        dotted = ".".join(map(str, key))
        if isinstance(part, PrimeConfig | ModalConfig | E2BConfig):
            if _is_given(spec.settings, (*key, "type")):
                raise SetupError(f"{dotted}.type={part.type} is a hosted service. Choose docker or podman.")
            holder = _at(settings, key[:-1])
            if holder[key[-1]]["type"] == part.type:
                holder[key[-1]] = _moved(part, isolated())
        elif isinstance(part, BaseClientConfig):
            if (urlsplit(part.base_url).hostname or "").endswith(_HOSTED_DOMAINS):
                raise SetupError(
                    f"{config.taskset.id} would call a model on verifiers' hosted service. "
                    f"Set {dotted}.base_url, and its model, to one of your own."
                )
            client = _at(settings, key)
            client["api_key_var"] = hidden(part.api_key_var)
            client["headers_from_env"] = {
                name: hidden(value) for name, value in part.headers_from_env.items()
            }
            client["timeout"]["read"] = part.timeout.read or _READ_SECONDS
    return secrets


def _moved(runtime: Any, place: Json) -> Json:
    """Return a local runtime with the image, the limits and the network rules of another."""
    from verifiers.v1.runtimes import DockerConfig

    if place["type"] == "subprocess":
        return place
    changed = runtime.model_dump(mode="json", exclude_defaults=True)
    return {name: value for name, value in changed.items() if name in DockerConfig.model_fields} | place


def _check_pairings(config: Any) -> None:
    from verifiers.v1.utils.compile import validate_pairing
    from verifiers.v1.utils.loaders import load_harness, task_type

    for role, harness in config.agent_harnesses().items():
        validate_pairing(load_harness(harness), task_type(config.taskset.id), getattr(config, role).runtime)


def _parts(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yield each of the configs inside a config, with its key."""
    children: Any = ()
    if hasattr(value, "model_dump"):
        yield key, value
        children = iter(value)
    elif isinstance(value, dict):
        children = value.items()
    elif isinstance(value, list | tuple):
        children = enumerate(value)
    for name, child in children:
        yield from _parts(child, (*key, name))


def _at(settings: Any, key: Key) -> Any:
    for part in key:
        settings = settings[part]
    return settings


def _is_given(settings: Json, key: Key) -> bool:
    try:
        _at(settings, key)
    except (LookupError, TypeError):
        return False
    return True


def _import_folder(name: str) -> str | None:
    from verifiers.v1.utils.loaders import import_taskset

    module = import_taskset(name)
    folder = Path(module.__file__).parents[module.__name__.count(".") + hasattr(module, "__path__")]
    return None if folder.resolve() == Path(sysconfig.get_path("purelib")).resolve() else str(folder)
