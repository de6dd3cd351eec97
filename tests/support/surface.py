"""What programs can rely on, one line for each flag, variable, route, name and argument.

`python -m tests.support.surface > tests/surface.txt` records it for a release.
"""

import inspect
from tempfile import TemporaryDirectory

import typer

import rolltap
import rolltap_agent
import rolltap_trainers
from rolltap.cli import app
from tests.support import models


def _commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        for parameter in command.params:
            flags = [flag for flag in (*parameter.opts, *parameter.secondary_opts) if flag.startswith("-")]
            yield from (f"flag {name} {flag}" for flag in flags)
            if parameter.envvar:
                yield f"variable {name} {parameter.envvar}"


def _arguments(name, function):
    yield f"name {name}"
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            yield f"position {name} {position} {parameter.name}"
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            optional = parameter.default is not parameter.empty
            yield f"argument {name} {parameter.name}"
            yield from [f"optional {name} {parameter.name}"] if optional else []


def _names():
    for package in (rolltap, rolltap_trainers, rolltap_agent):
        for export in package.__all__:
            name, value = f"{package.__name__}.{export}", getattr(package, export)
            yield from _arguments(name, value)
            for member, inner in inspect.getmembers(value) if inspect.isclass(value) else ():
                if inspect.isfunction(inner) and member[0] != "_" and inner.__module__.startswith("rolltap"):
                    yield from _arguments(f"{name}.{member}", inner)


def _routes():
    with (
        TemporaryDirectory() as store,
        rolltap.Gateway(models.SMOLLM2, engine="http://127.0.0.1:9", store=store) as gateway,
    ):
        for route in gateway._server.app.routes:
            yield from (
                f"route {method} {route.path}" for method in getattr(route, "methods", None) or ["GET"]
            )


def surface():
    return sorted({*_commands(), *_names(), *_routes()})


if __name__ == "__main__":
    print(*surface(), sep="\n")
