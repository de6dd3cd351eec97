"""Offers Python functions, and the methods of a class, as tools."""

import asyncio
import contextvars
import copy
import inspect
import json
import logging
import queue
import secrets
import threading
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from types import CodeType
from typing import Any

import msgspec
import pydantic_core

from rolltap.agentcore.evidence import causes, is_from_sdk, is_outage
from rolltap.errors import AgentFailure, InfrastructureFailure, SetupError, Unavailable
from rolltap.rewards.evaluators import is_marked_evaluator
from rolltap.rewards.values import as_text
from rolltap.rollouts.agents.base import Job
from rolltap.rollouts.agents.children import ChildProcesses, kill_marked, watch_processes
from rolltap.rollouts.agents.environment import (
    TOOL_BROKEN,
    TOOLS_UNAVAILABLE,
    Environment,
    EnvironmentSource,
    Step,
)
from rolltap.rollouts.agents.tools.redaction import without_secrets
from rolltap.rollouts.agents.tools.signatures import BadArguments, Signature
from rolltap.tasks.task import Task
from rolltap.utils import plugins
from rolltap.utils.interrupts import Interrupted
from rolltap.utils.json import Json
from rolltap.utils.user_modules import users_file

logger = logging.getLogger("rolltap")

CLASS_NAME = "Tools"
# A method with one of these names and no parameters is Rolltap's to call, and not the model's.
_HOOKS = ("state", "close")
_RUN_VARIABLE = "ROLLTAP_TOOLS_RUN"
_START_SECONDS = 600
_CLOSE_SECONDS = 10

Function = Callable[..., Any]


class _Raised(Exception):
    """Holds what the user's code raised, which asyncio might otherwise take for control flow."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(without_secrets(plugins.describe(error)))
        self._error = error

    def is_outage(self, arguments: Collection[object] = ()) -> bool:
        """Say whether the tool said so, or a model is down that the policy's arguments did not choose."""
        if any(isinstance(cause, Unavailable) for cause in causes(self._error)):
            return True
        if not is_outage(self._error, None):
            return False
        for cause in causes(self._error):
            # httpx raises if an error has no request.
            with suppress(AttributeError, RuntimeError, ValueError):
                request = cause.request  # type: ignore[attr-defined]
                # If no SDK made the request, the policy may have chosen its address.
                if not is_from_sdk(request):
                    return False
                is_unknown = getattr(cause, "status_code", None) == HTTPStatus.NOT_FOUND
                return not (is_unknown and json.loads(request.content).get("model") in arguments)
        return True


class PythonTools(EnvironmentSource):
    """The tools of a file, or one function or class.

    A file is run afresh for each rollout, so that rollouts share none of its variables.
    """

    def __init__(self, spec: str, evaluators: Collection[str] = ()) -> None:
        self._spec = spec
        self._code: CodeType | None = None
        self._mark = secrets.token_hex(8)
        self._patches = ExitStack()
        if isinstance(spec, plugins.FunctionSpec):
            if inspect.ismethod(spec.function) and not inspect.isclass(spec.function.__self__):
                raise SetupError(
                    f"The tool {spec.function.__qualname__} belongs to one object, which all rollouts "
                    "would share. Give its class, or a function that calls it."
                )
            self._namespace = {_name_of(spec.function): spec.function}
            self._names = list(self._namespace)
            return
        if spec.endswith(".py"):
            module = plugins.load_module(spec)
            # A model that could call its evaluator could try answers until one passes.
            hidden = [plugins.load_object(name) for name in evaluators if ":" in name]
            hidden += filter(is_marked_evaluator, vars(module).values())
            self._names = [name for name in _offered(vars(module)) if vars(module)[name] not in hidden]
        else:
            source, _, name = spec.rpartition(":")
            if not callable(plugins.load_object(spec)):
                raise SetupError(f"--tools names {spec}, which is neither a function nor a class.")
            module, self._names = plugins.load_module(source), [name]
        self._namespace = vars(module)
        # An installed library is not run again.
        if path := Path(spec) if spec.endswith(".py") else users_file(module):
            self._code = compile(path.read_bytes(), path.absolute(), "exec", dont_inherit=True)

    async def prepare(self, tasks: Sequence[Task]) -> Sequence[str]:
        self._patches.enter_context(watch_processes)
        try:
            async with self._open(tasks[0].fields) as tools:
                await tools.finish()
        except (InfrastructureFailure, AgentFailure) as failure:
            raise SetupError(f"{tasks[0].origin}: {failure}") from None
        if not tools.tools:
            raise SetupError(
                f"{self._spec} offers no tool. Define a public function in it, or a class called "
                f"{CLASS_NAME} with public methods."
            )
        return [tool["function"]["name"] for tool in tools.tools]

    def open(self, job: Job) -> AbstractAsyncContextManager[Environment]:
        return self._open(job.payload)

    async def aclose(self) -> None:
        with self._patches:
            await asyncio.to_thread(kill_marked, _RUN_VARIABLE, self._mark)

    @asynccontextmanager
    async def _open(self, task: Json) -> AsyncIterator["_Toolbox"]:
        toolbox = _Toolbox(ChildProcesses({_RUN_VARIABLE: self._mark}))
        try:
            try:
                async with asyncio.timeout(_START_SECONDS):
                    namespace = await toolbox.run(self._fresh_namespace)
                    for name in self._names:
                        await toolbox.add(name, namespace[name], task)
            except (_Raised, TimeoutError) as error:
                problem = str(error) or f"It took over {_START_SECONDS} s."
                raise InfrastructureFailure(
                    TOOLS_UNAVAILABLE, f"The tools of {self._spec} did not start. {problem}"
                ) from None
            yield toolbox
        finally:
            await toolbox.aclose()

    def _fresh_namespace(self) -> dict[str, Any]:
        if self._code is None:
            return self._namespace
        kept = ("__name__", "__file__", "__package__", "__spec__", "__loader__", "__path__")
        namespace = {name: self._namespace[name] for name in kept if name in self._namespace}
        exec(self._code, namespace)
        return namespace


class _Toolbox(Environment):
    """One rollout's functions. The blocking ones share a thread, which a SQLite connection insists on."""

    def __init__(self, children: ChildProcesses) -> None:
        self.tools: list[Json] = []
        self._functions: dict[str, tuple[Function, Signature]] = {}
        self._instances: list[object] = []
        self._children = children
        self._context = contextvars.copy_context()
        self._context.run(children.track)
        self._work: queue.SimpleQueue[tuple[Callable[[], object], Future[Any]] | None] = queue.SimpleQueue()
        self._is_stuck = False
        # A daemon that hangs holds up nothing, not even exit.
        threading.Thread(target=self._context.copy().run, args=(self._serve,), daemon=True).start()

    async def add(self, name: str, member: Function, task: Json) -> None:
        functions = {name: member}
        if inspect.isclass(member):
            if not (plugins.accepts(member, 1) or plugins.accepts(member, 0)):
                raise SetupError(
                    f"The class {name} must be made as {name}(task) or {name}(). Change its __init__."
                )
            # The other attempts at this task share its fields.
            arguments = [copy.deepcopy(task)] if plugins.accepts(member, 1) else []
            self._instances.append(instance := await self.run(partial(_instance_of, member, *arguments)))
            functions = _methods(instance)
        for tool, function in functions.items():
            signature = Signature(tool, function)
            self._functions[tool] = function, signature
            self.tools.append(signature.schema)

    async def call(self, name: str, arguments: Json) -> Step:
        function, signature = self._functions[name]

        def call() -> object:
            try:
                positional, keywords = signature.bind(arguments)
            except BadArguments as error:
                return f"Error: the arguments do not fit {name}. {error}"
            return function(*positional, **keywords)

        try:
            return Step(await self.run(call, _as_observation))
        except _Raised as error:
            if error.is_outage(list(arguments.values())):
                raise Unavailable(f"The tool {name} raised {error}") from None
            return Step(f"Error: {error}")

    async def finish(self) -> Json:
        state: Json = {}
        for instance in self._instances:
            try:
                state |= await self.run(_hook(instance, "state") or partial(_attributes, instance), _as_state)
            except _Raised as error:
                message = f"The state of {type(instance).__name__} cannot be read. {error}"
                raise (
                    Unavailable(message) if error.is_outage() else AgentFailure(TOOL_BROKEN, message)
                ) from None
        return {"state": state} if self._instances else {}

    async def aclose(self) -> None:
        try:
            if self._is_stuck:
                # This may free the thread, if it waits for a process.
                self._children.kill()
            async with asyncio.timeout(1 if self._is_stuck else _CLOSE_SECONDS):
                for close in filter(None, (_hook(instance, "close") for instance in self._instances)):
                    await self.run(close)
        except (_Raised, TimeoutError) as error:
            logger.warning("Closing a rollout's tools failed. %s", str(error) or "It took too long.")
        finally:
            self._children.kill()
            self._work.put(None)

    async def run(self, function: Callable[[], object], convert: Function = lambda value: value) -> Any:
        """Call the user's code, and convert its result. Raises _Raised."""
        try:
            result = await self._on_thread(function)
            if inspect.isawaitable(result):
                running = asyncio.create_task(_guarded(result), context=self._context.copy())
                running.add_done_callback(plugins.ignore_result)
                try:
                    # A tool that ignores its cancellation must not keep the rollout open.
                    result = await asyncio.shield(running)
                finally:
                    running.cancel()
            return await self._on_thread(partial(convert, result))
        except asyncio.CancelledError:
            self._is_stuck = True
            raise

    async def _on_thread(self, function: Callable[[], object]) -> Any:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self._work.put((function, future))
        return await asyncio.wrap_future(future)

    def _serve(self) -> None:
        self._children.thread = threading.get_native_id()
        for function, future in iter(self._work.get, None):
            try:
                future.set_result(function())
            except BaseException as error:  # noqa: BLE001 - the boundary with the user's code.
                future.set_exception(_Raised(error))


async def _guarded(awaitable: Any) -> object:
    async def wait() -> object:
        return await awaitable

    try:
        return await plugins.call(wait)
    except Interrupted:
        raise InfrastructureFailure("interrupted", "The run was stopped.") from None
    except BaseException as error:  # noqa: BLE001 - the boundary with the user's code.
        raise _Raised(error) from None


def _offered(namespace: dict[str, Any]) -> list[str]:
    """Return the names of a module's tools: those in `__all__`, or else its own public functions."""
    if "__all__" in namespace:
        if missing := [name for name in namespace["__all__"] if name not in namespace]:
            raise SetupError(f"{namespace['__file__']} has no `{missing[0]}`. Take it out of __all__.")
        return [name for name in namespace["__all__"] if callable(namespace[name])]
    own = [
        name
        for name, value in namespace.items()
        if inspect.isroutine(value)
        and getattr(value, "__module__", None) == namespace["__name__"]
        and not name.startswith("_")
    ]
    return own + ([CLASS_NAME] if inspect.isclass(namespace.get(CLASS_NAME)) else [])


def _name_of(function: Function) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


def _members(cls: type) -> Json:
    return {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}


def _instance_of(cls: type, *arguments: object) -> object:
    """Make an instance that shares no list, dict or set of its class with another."""
    copies = {
        name: copy.deepcopy(value)
        for name, value in _members(cls).items()
        if isinstance(value, list | dict | set) and not name.startswith("__")
    }
    return (type(cls.__name__, (cls,), copies) if copies else cls)(*arguments)


def _methods(instance: object) -> dict[str, Function]:
    return {
        name: getattr(instance, name)
        for name, value in _members(type(instance)).items()
        if not name.startswith("_")
        and inspect.isfunction(getattr(value, "__wrapped__", value))
        and not (name in _HOOKS and _hook(instance, name))
    }


def _hook(instance: object, name: str) -> Function | None:
    method = getattr(instance, name) if callable(getattr(type(instance), name, None)) else None
    return method if method and not inspect.signature(method).parameters else None


def _attributes(instance: object) -> Json:
    names = [*getattr(instance, "__dict__", ()), *dir(instance)]
    values = {name: getattr(instance, name) for name in names if not name.startswith("_")}
    return {name: value for name, value in values.items() if not callable(value)}


def _as_observation(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(_plain(value, as_text)).decode()


def _as_state(state: object) -> Json:
    if not isinstance(state, dict):
        raise TypeError(f"state() must return a dict, and not {state!r:.80}")
    plain: Json = {}
    for name, value in state.items():
        try:
            # Unlike msgspec, this can refuse NaN, which would become null.
            plain |= msgspec.json.decode(json.dumps(_plain({name: value}, _refuse), allow_nan=False))
        except (TypeError, ValueError, pydantic_core.PydanticSerializationError) as error:
            raise TypeError(
                f"`{name}` is not JSON ({error}). Start its name with _, or have state() return it as JSON."
            ) from None
    return plain


def _refuse(value: object) -> object:
    raise TypeError(f"it holds an object of the class {type(value).__name__}")


def _plain(value: object, otherwise: Callable[[object], object]) -> object:
    """Return a value as JSON's types. What has no such form is given to `otherwise`."""
    return pydantic_core.to_jsonable_python(
        value, fallback=lambda other: other.tolist() if hasattr(other, "tolist") else otherwise(other)
    )
