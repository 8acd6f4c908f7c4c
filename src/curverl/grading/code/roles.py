"""What runs in the sandbox: the model's program in one process, and its tests in another."""

import ast
import atexit
import builtins
import copy
import functools
import importlib
import inspect
import os
import pickle
import random
import site
import sys
import threading
import unittest
from collections.abc import Awaitable, Callable
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from curverl.grading.code import analysis
from curverl.grading.code.borrowed import refill
from curverl.grading.code.handles import type_of
from curverl.grading.code.link import Link
from curverl.grading.code.suites import Suite
from curverl.grading.sandbox.limits import PASSED
from curverl.grading.sandbox.server import LINK, ORDERS

for _usual in "bisect", "dataclasses", "heapq", "string":  # Imported once, and not by each program.
    importlib.import_module(_usual)
site.setquit()


def _orders() -> Any:
    with open(ORDERS, "rb") as file:
        return pickle.load(file)


def _awaited(awaitable: Awaitable[object]) -> object:
    import asyncio

    async def wait() -> object:
        return await awaitable

    return asyncio.run(wait())


def program() -> int:
    """Run a script, or define a program and answer the judge. Nothing here is trusted once the program begins."""
    source, given = _orders()
    name = "__main__" if given is None else "solution"
    module = sys.modules[name] = ModuleType(name)
    sys.argv = ["solution.py"]
    sys.stdin, sys.stdout, sys.stderr = (open(n, "w" if n else "r", closefd=False) for n in range(3))  # noqa: SIM115
    if given is None:
        os.close(LINK)
        return _run_script(source, vars(module))
    if source.lstrip("\n")[0] in " \t":  # The body of the function that the prompt began.
        given, source = "", f"{given}\n{source}"
    for text in given, source:
        exec(compile(text, "solution.py", "exec"), vars(module))
    names = vars(module)
    operations: dict[str, Callable[..., object]] = {
        "names": lambda: list(names), "global": names.__getitem__, "deepcopy": copy.deepcopy, "await": _awaited,
        "refillglobal": lambda name, changed: refill(names[name], changed),
    }  # fmt: skip
    Link(LINK, operations, guarded=False).serve()
    return 1


def _run_script(source: str, names: dict[str, Any]) -> int:
    stdout = sys.stdout
    try:
        exec(compile(source, "solution.py", "exec"), names)
    except SystemExit as ending:
        if ending.code:
            return 1
    # What the interpreter does as it exits.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for stream in sys.stdout, stdout, sys.__stdout__:
        if stream and not getattr(stream, "closed", False):
            stream.flush()
    names.clear()  # A file that it opened on the output is flushed as it goes.
    return 0


class _Names(dict[str, Any]):
    """The tests' built-in names. Any that is missing is the program's, as it stands now."""

    def __init__(self, link: Link, suite: Suite) -> None:
        super().__init__(vars(builtins), __type_of__=type_of)
        self._link, self._modules, self.used = link, suite.modules, False
        self.defined = [name for name in link.ask("names") if not name.startswith("__")]
        self._asked = suite.asked | set([name for name in suite.contested if name in self.defined][:1])
        for name in self._asked:
            self.pop(name, None)

    def __missing__(self, name: str) -> Any:
        if name in self._modules:
            return importlib.import_module(name)
        if name in analysis.WELL_KNOWN and name not in self._asked:
            return resolve_name(analysis.WELL_KNOWN[name])
        return self.of_program(name)

    def of_program(self, name: str) -> Any:
        if name not in self.defined:
            os._exit(1)  # A NameError would satisfy a test that expects any exception.
        self.used = True
        return self._link.ask("global", name)


def judge() -> int:
    """Run the tests. Only reaching their end gives PASSED."""
    suite: Suite = _orders()
    trees = [ast.parse(piece) for piece in suite.pieces]
    for tree in trees:
        ast.fix_missing_locations(analysis.TypesOfHandles().visit(tree))
    may_stop = any("StopIteration" in analysis.loaded(tree) for tree in trees)
    outside = _Names(Link(LINK, {}, guarded=True, may_stop=may_stop), suite)
    tests = sys.modules["__main__"] = ModuleType("__main__")
    solution = sys.modules["solution"] = ModuleType("solution")

    def imported(name: str) -> object:
        if name not in outside.defined:
            raise AttributeError(name)
        return outside.of_program(name)

    # `from solution import *` brings nothing, so that it replaces no built-in. Its names are found all the same.
    vars(solution).update(__getattr__=imported, __all__=[])
    names = vars(tests)
    names["__builtins__"] = outside
    vars(unittest)["main"] = lambda *_, **__: None  # Its classes are run below.
    random.seed(0)
    exec(suite.helpers, names)
    for name in suite.asked:
        names.pop(name, None)
    waiting: list[object] = []
    called: set[object] = set()
    for statement in (statement for tree in trees for statement in tree.body):
        try:
            exec(compile(ast.Module([statement], []), "tests.py", "exec"), names)
        except SystemExit as ending:
            if ending.code or statement is not trees[-1].body[-1]:
                return 1
        for name in filter(names.__contains__, analysis.tests_in(statement)):
            names[name] = names[name] if isinstance(names[name], type) else _watched(names[name], called)
            waiting.append(names[name])
    return PASSED if all(test in called or _passes(test) for test in waiting) and outside.used else 1


def _watched(test: Callable[..., object], called: set[object]) -> Callable[..., object]:
    """Notes that the tests ran it themselves. Its failure counts even if their own runner would only print it."""

    @functools.wraps(test)
    def run(*arguments: object, **keywords: object) -> object:
        called.add(run)
        try:
            return test(*arguments, **keywords)
        except Exception:
            os._exit(1)

    return run


def _passes(test: Any) -> bool:
    if not isinstance(test, type):
        result = test()
        if inspect.isgenerator(result):
            list(result)
        return (_awaited(result) if inspect.iscoroutine(result) else result) is not False
    if issubclass(test, unittest.TestCase):
        report = unittest.defaultTestLoader.loadTestsFromTestCase(test).run(unittest.TestResult())
        return report.wasSuccessful() and (report.testsRun > len(report.skipped) or not report.skipped)
    for name in (name for name in dir(test) if name.startswith("test")):
        instance = test()
        if setup := getattr(instance, "setup_method", None):
            setup(*[getattr(instance, name)][: len(inspect.signature(setup).parameters)])
        if not _passes(getattr(instance, name)):
            return False
    return True
