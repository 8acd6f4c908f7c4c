"""Calling a user's function by what it names. This runs where the function lives: in a worker, or in place."""

import asyncio
import inspect
import math
import threading
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

from curverl import usercode
from curverl.errors import UserError, excerpt
from curverl.jsonl import Row

BATCH = "batch"  # Among `reads`, it says that the function takes many completions at once.
_EXTRAS = ("problem", "row", "truncated")
_OURS = ("completion", "gold", *_EXTRAS, "tokens")
_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


class Binding:
    """`reads` holds the fields of a submission that the function needs. Each call brings those, and the gold."""

    def __init__(self, spec: str, is_shaping: bool) -> None:
        self._function: Callable[..., Any] = usercode.load(spec)
        ours = (*_OURS, "correct") if is_shaping else _OURS
        try:
            self._signature = inspect.signature(self._function)
        except (TypeError, ValueError):
            raise UserError(f"{spec} is not a function") from None
        kinds = {name: parameter.kind for name, parameter in self._signature.parameters.items()}
        self._takes_all = inspect.Parameter.VAR_KEYWORD in kinds.values()
        self._names = [name for name, kind in kinds.items() if not kind.name.startswith("VAR_")]
        named, extras = [name for name in ours if name in self._names], [n for n in _EXTRAS if n in self._names]
        # (fields by position, fields by name), the likeliest first. A grader of two arguments takes any names.
        ways = [(2, extras), (0, named)][:: -1 if is_shaping else 1]
        ways += [(count, [name for name in named if name not in self._names[:count]]) for count in (2, 1)]
        self._way = next((way for way in ways if (way[0] or way[1]) and self._binds(*way)), None)
        self._may_be_trls = bool({"completions", "completion_ids"} & set(self._names)) or (
            self._takes_all and not self._binds(2, extras) and not named and set(self._names[:1]) <= set(_TRL)
        )
        if self._may_be_trls:
            self.reads: tuple[str, ...] = (*_EXTRAS, "chat", "token_ids", "step", "steps", BATCH)
        elif self._way:
            self.reads = (*_OURS[: self._way[0]], *self._way[1])
        else:
            raise UserError(
                f"{spec} must be a function of any of {', '.join(ours)}, or TRL's function(completions, **kwargs)"
            )
        self._wants_chats = False

    def _binds(self, positional: int, names: list[str]) -> bool:
        try:
            self._signature.bind(*[None] * positional, **dict.fromkeys(names))
        except TypeError:
            return False
        return True

    def __call__(self, calls: list[Row]) -> list[float | None]:
        if self._may_be_trls and (self._takes_all or not self._way or self._names_only_trls(calls[0]["row"])):
            return [None if value is None else _number(value) for value in self._as_trl(calls)]
        assert self._way
        positional, names = self._way
        return [
            _number(self._call(*(call[key] for key in _OURS[:positional]), **{key: call[key] for key in names}))
            for call in calls
        ]

    def _names_only_trls(self, row: Row) -> bool:
        required = (name for name in self._names if self._signature.parameters[name].default is inspect.Parameter.empty)
        return all(name in _TRL or name in row for name in required)

    def _as_trl(self, calls: list[Row]) -> list[object]:
        """A prompt's completions stand together, as in TRL."""
        firsts: dict[int, int] = {}
        order = sorted(range(len(calls)), key=lambda place: firsts.setdefault(id(calls[place]["row"]), place))
        calls = [calls[place] for place in order]
        try:
            values = list(self._call(**self._keywords(calls, self._wants_chats)))
        except (TypeError, IndexError, AttributeError):
            if self._wants_chats or calls[0]["chat"]:
                raise
            values, self._wants_chats = list(self._call(**self._keywords(calls, True))), True  # It reads messages.
        if len(values) != len(calls):
            raise UserError(f"it returned {len(values)} values for {len(calls)} completions")
        by_place = dict(zip(order, values, strict=True))
        return [by_place[place] for place in range(len(calls))]

    def _keywords(self, calls: list[Row], as_chats: bool) -> Row:
        columns = dict.fromkeys(key for call in calls for key in call["row"] if key not in ("prompt", "completion"))
        keywords: Row = {column: [call["row"].get(column) for call in calls] for column in columns}
        as_chats = as_chats or bool(calls[0]["chat"])
        keywords |= {
            "prompts": [c["chat"] or _turn("user", c["problem"]) if as_chats else c["problem"] for c in calls],
            "completions": [_turn("assistant", c["completion"]) if as_chats else c["completion"] for c in calls],
            "completion_ids": [list(call["token_ids"]) for call in calls],
            "trainer_state": SimpleNamespace(global_step=max(calls[0]["step"] - 1, 0), max_steps=calls[0]["steps"]),
            **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
        }
        return {key: value for key, value in keywords.items() if self._takes_all or key in self._names}

    def _call(self, /, *arguments: object, **keywords: object) -> Any:
        result = self._function(*arguments, **keywords)
        return asyncio.run_coroutine_threadsafe(result, _loop()).result() if inspect.iscoroutine(result) else result


def _turn(role: str, text: str) -> list[Row]:
    return [{"role": role, "content": text}]


def _number(value: Any) -> float:
    if not hasattr(value, "__float__") or math.isnan(value):
        raise UserError(f"it returned {excerpt(value)}, which is not a number")
    return float(value)


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """In a thread of its own, since a notebook's is already running. A client may stay bound to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
