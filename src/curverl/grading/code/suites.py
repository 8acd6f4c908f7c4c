"""A row's tests, in the layouts that data sets use."""

import ast
import json
import re
import textwrap
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from curverl.grading.code import analysis


class Case(NamedTuple):
    input: str
    output: str


class Suite(NamedTuple):
    pieces: tuple[str, ...]  # run in order, in one namespace
    given: str  # runs before the program, so it holds no test
    helpers: str  # runs before the tests
    asked: frozenset[str]  # names that are the program's, whatever else has them
    modules: frozenset[str]  # standard modules that the tests use without importing them
    contested: tuple[str, ...]  # built-in or well-known names, of which one must be what is tested


def read_tests(row: dict[str, Any]) -> Suite | list[Case]:
    """Raises ValueError, with the reason, if the row has no tests that can tell right from wrong."""
    cells = {key.strip().lower(): value for key, value in row.items()}
    tests = next((found for key in ("tests", "test_list", "test") if (found := _decoded(cells.get(key)))), None)
    if not tests:
        raise ValueError("it has no tests; put them in a column `tests`")
    if isinstance(tests, list) and all(isinstance(case, dict) for case in tests):
        return [_case(case) for case in tests]
    setup = [text for key in ("test_imports", "test_setup_code") for text in _texts(_decoded(cells.get(key)), key)]
    entry = str(cells.get("entry_point") or "").strip()
    prose = [text for key in ("prompt", "problem", "question", "text") if isinstance(text := cells.get(key), str)]
    return _suite((*setup, *_texts(tests, "tests")), entry, tuple(prose))


def _decoded(cell: object) -> object:
    """A CSV holds a list as JSON, or as pandas writes it."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(cell.strip())
    return cell.strip() and cell if isinstance(cell, str) else cell


def _texts(value: object, column: str) -> list[str]:
    texts = value if isinstance(value, list | tuple) else [value] if value else []
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f'its {column} must be text, a list of texts, or a list of {{"input", "output"}}')
    return [str(text) for text in texts]


def _case(case: dict[str, object]) -> Case:
    parts = [case.get("input"), case.get("output")]
    if not all(type(part) in (str, int) for part in parts):
        raise ValueError('each of its test cases needs an "input" and an "output", as text')
    return Case(*map(str, parts))


def _parsed(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, "tests", "exec", dont_inherit=True)
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"its tests do not compile: {error}") from None


def _stub(prose: tuple[str, ...], entry: str) -> str:
    """HumanEval's prompt is code: imports, helpers, and the signature of the function that is asked for."""
    for text in prose if entry else ():
        for source in text, f"{text.rstrip()}\n    pass\n":
            with suppress(ValueError):
                if entry in analysis.definitions(_parsed(source)):
                    return source
    return ""


@lru_cache(maxsize=1024)
def _suite(texts: tuple[str, ...], entry: str, prose: tuple[str, ...]) -> Suite:
    pieces = [textwrap.dedent(text) for text in texts]
    tree = ast.Module([statement for piece in pieces for statement in _parsed(piece).body], [])
    if entry and "check" in analysis.definitions(tree) and "check" not in analysis.loaded(tree):
        pieces.append(f"check({entry})")
        tree.body += _parsed(pieces[-1]).body
    analysis.require_checks(tree)
    helpers = _stub(prose, entry)
    asked = {entry, *re.findall(r"\b(?:def|class) +(\w+) *[(:]", "" if helpers else "\n".join(prose))}
    asked &= analysis.loaded(tree)
    modules, contested = analysis.outside_names(tree, asked, analysis.bound(_parsed(helpers)) - {entry})
    given = "\n".join([*analysis.shared_statements(tree), helpers])
    return Suite(tuple(pieces), given, helpers, frozenset(asked), modules, contested)
