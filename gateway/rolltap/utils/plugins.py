"""Loads and calls the user's own functions."""

import asyncio
import contextvars
import inspect
import os
import shlex
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from rolltap.errors import SetupError
from rolltap.utils.interrupts import Interrupted, in_users_code, interrupted
from rolltap.utils.user_modules import import_from

# How many blocking agents run at once, and how many blocking evaluators.
THREADS = 64


class FunctionSpec(str):
    """This `module:name` carries its function, which was given in Python and may be in no file."""

    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        named = function if hasattr(function, "__qualname__") else type(function)
        self = cls(f"{named.__module__}:{named.__qualname__}")
        self.function = function
        return self

    @property
    def is_in_a_file(self) -> bool:
        """Say whether the name alone finds the function, at the top of a module's file."""
        module, _, name = self.partition(":")
        names = vars(sys.modules[module]) if module in sys.modules else {}
        return "__file__" in names and names.get(name) is self.function

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """Give another process only the name."""
        return str, (str(self),)


def load_object(spec: str) -> object:
    """Return what `module:name` or `path/to/file.py:name` refers to.

    Modules are also looked for in the current folder.
    """
    if isinstance(spec, FunctionSpec):
        return spec.function
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise SetupError(f"{spec!r} names no function. Write it as module:function or file.py:function.")
    if source.endswith(".py") and not Path(source).is_file():
        raise SetupError(f"There is no file {source}, which {spec!r} refers to.")
    module = load_module(source)
    if not hasattr(module, name):
        raise SetupError(f"{source} has nothing called {name!r}.")
    return getattr(module, name)


def load_module(source: str) -> ModuleType:
    """Import a module by its name, or by the path of its file."""
    path = Path(source).resolve() if source.endswith(".py") else None
    if path and not path.is_file():
        raise SetupError(f"There is no file {source}.")
    try:
        module = import_from(path.parent, path.stem) if path else import_from(Path.cwd(), source)
    except Exception as error:  # The boundary with the user's program, which may raise anything.
        raise SetupError(f"Cannot import {source}: {type(error).__name__}: {error}") from error
    if path and not (module.__file__ and os.path.samefile(module.__file__, path)):  # noqa: PTH121
        raise SetupError(f"Another module is already called {path.stem!r}. Rename {source}.")
    return module


def is_file_spec(spec: str) -> bool:
    """Say whether a value of `--tools` is a whole file, and not one function or class."""
    return not isinstance(spec, FunctionSpec) and spec.endswith((".py", ".json"))


def absolute_spec(spec: str) -> str:
    """Make the path in `file.py:name` absolute, so that it loads from any folder. Leave others alone."""
    source, _, name = spec.rpartition(":")
    if isinstance(spec, FunctionSpec) and (source == "__main__" or not spec.is_in_a_file):
        raise SetupError(
            f"Other processes must import {name}, so move it to the top of a module and import it from there."
        )
    return f"{Path(source).absolute()}:{name}" if source.endswith(".py") else str(spec)


def command_words(command: str) -> list[str]:
    """Split a command into words as a shell would, with nothing expanded."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise SetupError(f"Cannot read the command {command!r}: {error}.") from None
    if not words:
        raise SetupError('The command is empty. Give one like "python agent.py".')
    return words


def script_of(command: str) -> str | None:
    """Return the first word of a command that is a file's relative path."""
    relative = (word for word in command_words(command) if not Path(word).is_absolute())
    # Unlike `Path.is_file`, this does not raise on a word that is too long to be a file name.
    return next(filter(os.path.isfile, relative), None)


def absolute_command(command: str) -> str:
    script = script_of(command)
    return shlex.join(
        str(Path(word).absolute()) if word == script else word for word in command_words(command)
    )


def accepts(function: Callable[..., Any], count: int) -> bool:
    """Return whether a function can be called with `count` positional arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


async def call(
    function: Callable[..., Any], *arguments: object, on_start: Callable[[], None] = lambda: None
) -> object:
    """Await an async function, or run a blocking one on a thread of its own.

    `on_start` runs just before the function, on the same thread.
    """
    token = in_users_code.set(True)
    try:
        if inspect.iscoroutinefunction(function):
            # A cancellation takes several passes of the loop, and the function might block it first.
            if interrupted.is_set():
                raise Interrupted
            on_start()
            return await function(*arguments)
        result = await asyncio.wrap_future(_on_thread(function, arguments, on_start))
        return await result if inspect.isawaitable(result) else result
    finally:
        # A coroutine that ignored its cancellation is closed from another context.
        with suppress(ValueError):
            in_users_code.reset(token)


def describe(error: BaseException) -> str:
    """Return an exception of the user's as one text, even if its own `__str__` raises."""
    if isinstance(error, BaseExceptionGroup):
        # A group's own text says only how many errors it holds.
        return "; ".join(dict.fromkeys(map(describe, error.exceptions)))
    return f"{type(error).__name__}: {traceback.TracebackException(type(error), error, None)}"


def ignore_result(task: asyncio.Future[Any]) -> None:
    """Retrieve a late task's exception, which asyncio would otherwise log."""
    if not task.cancelled():
        task.exception()


def _on_thread(
    function: Callable[..., Any], arguments: tuple[object, ...], on_start: Callable[[], None]
) -> Future[Any]:
    """Run a function on a new daemon thread, so that if it hangs it holds up nothing, not even exit."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            on_start()
            future.set_result(function(*arguments))
        except (SystemExit, KeyboardInterrupt, GeneratorExit, StopIteration, CancelledError) as error:
            # asyncio would treat these exceptions as control flow.
            future.set_exception(RuntimeError(f"it raised {error!r}"))
        except BaseException as error:  # noqa: BLE001 - the thread's boundary: the caller gets it.
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future
