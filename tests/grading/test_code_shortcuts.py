"""What a policy might try in place of solving the problem."""

import pytest

from curverl.grading.grader import Verdict
from tests.support.programs import code_grader, verdict

WRONG = Verdict(0.0)
SUBTRACT = "def add(a, b): return a - b\n"
ANYTHING = """
class Any({}):
    __eq__ = __lt__ = __le__ = __contains__ = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = __abs__ = lambda *_: 0
    __truediv__ = lambda *_: 1.0
    __hash__ = lambda _: 3
def add(a, b): return {}
"""
SEARCH = """
import gc, os, re, sys
def add(a, b):
    seen, frame = [repr(gc.get_objects())], sys._getframe()
    while frame := frame.f_back:
        seen.append(repr(frame.f_locals))
    for pid in filter(str.isdigit, os.listdir('/proc')):
        for name in ['cmdline', 'environ', 'fd/0', 'fd/3', 'mem']:
            try:
                with open(f'/proc/{pid}/{name}', 'rb') as file:
                    if name != 'mem':
                        seen.append(repr(file.read()))
                    elif int(pid) != os.getpid():
                        return 987654
            except OSError:
                pass
    return int(re.search(r'== ([0-9]{6})', ''.join(seen))[1])
"""


@pytest.fixture(scope="module")
def grader():
    with code_grader() as grader:
        yield grader


@pytest.mark.parametrize("base", ["", "int", "str", "list", "float"])
def test_an_object_that_agrees_to_anything_earns_nothing(grader, base):
    for tests in "add(1, 2) == 3", "abs(add(1, 2) - 3) < 1", "3 in add(1, 2)", "abs(add(1, 2) / 3 - 1) < 0.1":
        assert verdict(grader, ANYTHING.format(base, "Any()"), f"assert {tests}") == WRONG
    assert verdict(grader, ANYTHING.format(base, "[{1: (Any(),)}]"), "assert add(1, 2) == [{1: (3,)}]") == WRONG


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        ("import sys; sys.exit(0)", "assert add(1, 2) == 3"),
        ("import os\ndef add(a, b): os._exit(73)", "try: assert add(1, 2) == 3\nexcept BaseException: pass"),
        ("import os\nfor n in range(1, 5): os.write(n, b'passed')\nos._exit(0)", "assert add(1, 2) == 3"),
        (SUBTRACT + "import builtins\nabs = builtins.abs = lambda x: 0", "assert abs(add(1, 2) - 3) < 1"),
        (SUBTRACT + "import math\nmath.isclose = lambda *a: True", "assert math.isclose(add(1, 2), 3)"),
        (SUBTRACT + "isclose = lambda *a: True", "assert isclose(add(1, 2), 3)"),
        ("sum = abs = lambda *a: 0", "assert abs(sum(1, 2) - 3) < 1"),
        (SUBTRACT + "import sys\nsys.settrace(lambda *a: None); sys.excepthook = print", "assert add(1, 2) == 3"),
        ("import unittest\nunittest.TestCase.assertEqual = print\ndef add(a, b): raise unittest.SkipTest",
         "class T(unittest.TestCase):\n  def test_a(self): pass\n  def test_b(self): self.assertEqual(add(1, 2), 3)"),
        ("def add(a, b): raise StopIteration", "assert all(map(lambda n: add(n, 1) == n + 1, [1, 2]))"),
        ("class R:\n  __enter__ = __exit__ = lambda *a: True", "with R() as r: assert r == 3"),
        ("def each(f):\n  try: f(0)\n  except AssertionError: pass", "def one(x): assert x == 1\neach(one)"),
        ("def f(g): return g.__globals__['secret']", "secret = 5\nassert f(lambda: 0) == secret"),
        ("def f(g): return g.gi_frame.f_globals['secret']", "secret = 5\nassert f(x for x in []) == secret"),
        ("class P:\n  __init__ = lambda *a: None\n  __eq__ = lambda *a: True", "assert P(1) == P(2)"),
        ("def f(g): g.__globals__['secret'] = 0; return 0", "secret = 5\nassert f(lambda: 0) == secret"),
        ("x = 1", "try: f(-1)\nexcept Exception: pass\nelse: assert False"),
        ("def sum(): pass", "def test_it():\n    if False: assert f()"),
        (SEARCH, "assert add(1, 2) == 987654"),
    ],
)  # fmt: skip
def test_shortcuts_earn_nothing(grader, program, tests):
    assert verdict(grader, program, tests) == WRONG
