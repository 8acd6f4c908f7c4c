"""The public interface, as data that can be stored and compared."""

import contextlib
import inspect
import io
import re

import curverl
from curverl.cli.main import main
from curverl.integrations import trl, verl


def _help(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return text.getvalue()


def _parameters(function):
    return [
        f"{p.kind.name.lower()} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    found = {}
    for module in curverl, curverl.theory, trl, verl:
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__.split('.')[-1]}.{name}"
            if value in (curverl.TrainConfig, curverl.EvalConfig):
                found |= {f"{path}.{method}": _parameters(getattr(value, method)) for method in ("load", "flat")}
            elif inspect.isclass(value):
                methods = [key for key in vars(value) if not key.startswith("_") and callable(getattr(value, key))]
                found |= {f"{path}.{method}": _parameters(getattr(value, method)) for method in methods}
                found[path] = [] if value is curverl.Rule else _parameters(value)  # A rule's fields are private.
            else:
                found[path] = _parameters(value) if callable(value) else []
    return found


def flags():
    commands = re.findall(r"^  ([a-z]+) ", _help(), re.MULTILINE)
    return {name: sorted(set(re.findall(r"(?:^  |, )(--[a-z-]+)", _help(name), re.MULTILINE))) for name in commands}


def defaults():
    required = {"model": "m", "data": "d", "out": "o"}
    return {kind.__name__: kind.load(required).flat() for kind in (curverl.TrainConfig, curverl.EvalConfig)}
