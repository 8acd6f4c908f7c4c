"""An object in the other process.

It is never asked how it compares with a plain value, nor how far it lies from one: it could say anything. If its type
is a subclass of a plain one, such as a named tuple, its contents are fetched and compared here.
"""

import math
import operator
import re
from collections.abc import Callable
from types import CoroutineType, GeneratorType
from typing import Any

Operation = Callable[..., Any]

# Types that `isinstance` sees through a handle.
STANDARD: dict[str, type] = {
    kind.__name__: kind for kind in (re.Match, re.Pattern, GeneratorType, CoroutineType, map, filter, zip)
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_IN_PLACE = ("iadd", "isub", "imul")
_FORWARDED: dict[str, Operation] = {
    **{call.__name__: call for call in (len, iter, next, reversed, bool, str, repr, int, float, abs, round, format)},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "neg", "pos", "invert", "index")},
    "setattr": setattr, "delattr": delattr, "call": operator.call,
    "floor": math.floor, "ceil": math.ceil,
    "enter": lambda manager: manager.__enter__(),
    "instancecheck": lambda kind, value: isinstance(value, kind),
    "subclasscheck": lambda kind, other: issubclass(other, kind),
}  # fmt: skip
OPERATIONS: dict[str, Operation] = {
    **_FORWARDED,
    **{name: getattr(operator, f"__{name}__") for name in (*_COMPARISONS, *_ARITHMETIC, *_IN_PLACE, "contains")},
    "getattr": getattr,
    "hash": hash,
    "type": lambda value: type(value),
    "exit": lambda manager, error: manager.__exit__(error and type(error), error, None),
}


class Handle:
    __slots__ = ("_handle_ask", "_handle_base", "_handle_kind")
    _handle_ask: Operation
    _handle_base: type | None
    _handle_kind: type | None

    def __init__(self, ask: Operation, base: type | None, kind: type | None) -> None:
        object.__setattr__(self, "_handle_kind", kind)
        object.__setattr__(self, "_handle_ask", ask)
        object.__setattr__(self, "_handle_base", base)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._handle_base or self._handle_kind or Handle

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # NumPy would take an address from it, and read our memory there.
            raise AttributeError(name)
        return self._handle_ask("getattr", self, name)

    def __hash__(self) -> int:
        return hash(_plain(self)) if self._handle_base else int(self._handle_ask("hash", self))

    def __contains__(self, item: object) -> bool:
        if self._handle_base:
            return item in _plain(self)
        return bool(self._handle_ask("contains", self, item)) and not self._agrees_to_anything("contains")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        # Else `with Resource(): assert ...` could not fail.
        return bool(self._handle_ask("exit", self, error)) and not isinstance(error, AssertionError)

    def __deepcopy__(self, memo: object) -> object:
        return self._handle_ask("deepcopy", self)

    def _agrees_to_anything(self, operation: str) -> bool:
        try:
            return bool(self._handle_ask(operation, self, "\0no such value"))
        except Exception:
            return False


def type_of(value: Any) -> object:
    """What `type(value)` would be in one process."""
    if type(value) is not Handle:
        return type(value)
    if value._handle_kind:
        return value._handle_kind
    kind = value._handle_ask("type", value)
    return kind if type(kind) is Handle else Handle


def _plain(value: Any) -> Any:
    if type(value) is not Handle or not value._handle_base:
        return value
    contents = value._handle_ask("plain", value)
    if type(contents) is Handle:
        raise TypeError("the object has no plain value")
    return contents


def _is_opaque(value: object) -> bool:
    return type(value) is Handle and not value._handle_base


def _forwarded(name: str) -> Operation:
    return lambda self, /, *arguments, **keywords: self._handle_ask(name, self, *arguments, **keywords)


def _comparison(name: str) -> Operation:
    def compare(self: Handle, other: object) -> object:
        if not _is_opaque(self) and not _is_opaque(other):
            return OPERATIONS[name](_plain(self), _plain(other))
        if type(other) is not Handle or (name in ("eq", "ne") and self._agrees_to_anything("eq")):
            return NotImplemented
        if name in ("eq", "ne") and other._agrees_to_anything("eq"):
            return NotImplemented
        return self._handle_ask(name, self, other) if _is_opaque(self) and _is_opaque(other) else NotImplemented

    return compare


def _arithmetic(name: str, reflected: bool) -> Operation:
    def calculate(self: Handle, other: object) -> object:
        operands = (other, self) if reflected else (self, other)
        if type(other) is Handle and (self._handle_base is None) == (other._handle_base is None):
            return self._handle_ask(name, *operands)
        if not _is_opaque(self):
            return OPERATIONS[name](*map(_plain, operands))
        # A vector times 2 is a vector. But `abs(result - expected)` must not be the program's to work out.
        result = NotImplemented if name.endswith("sub") else self._handle_ask(name, *operands)
        return result if _is_opaque(result) else NotImplemented

    return calculate


for _name in _FORWARDED:
    setattr(Handle, f"__{_name}__", _forwarded(_name))
for _name in _COMPARISONS:
    setattr(Handle, f"__{_name}__", _comparison(_name))
for _name in (*_ARITHMETIC, *_IN_PLACE):
    setattr(Handle, f"__{_name}__", _arithmetic(_name, reflected=False))
for _name in _ARITHMETIC:
    setattr(Handle, f"__r{_name}__", _arithmetic(_name, reflected=True))
