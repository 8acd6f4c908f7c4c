"""Cutting normalised text at its brackets."""

import re

from curverl.grading.math.answers import MAX_DEPTH, TooCostly

_BRACKET = r"(?P<open>\\begin\{\w+\}|\\\{|[(\[{])|(?P<close>\\end\{\w+\}|\\\}|[)\]}])"


def split(text: str, separator: str) -> list[str]:
    """At separators that stand outside all brackets."""
    parts, start, depth = [], 0, 0
    for mark in re.finditer(f"(?P<cut>{separator})|{_BRACKET}", text):
        if mark["cut"] is None:
            depth += 1 if mark["open"] else -1
        elif depth == 0:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
    return [*parts, text[start:].strip()]


def enclosed(text: str) -> tuple[str, str] | None:
    """(both brackets, what is inside) where one pair holds all of the text."""
    marks, depth = list(re.finditer(_BRACKET, text)), 0
    for mark in marks:
        depth += 1 if mark["open"] else -1
        if depth > MAX_DEPTH:
            raise TooCostly
        if depth <= 0:
            whole = depth == 0 and marks[0].start() == 0 and mark.end() == len(text)
            return (marks[0][0] + mark[0], text[marks[0].end() : mark.start()].strip()) if whole else None
    return None


def group_end(text: str, start: int) -> int | None:
    """Just past the brace that closes the one at `start`."""
    depth = 0
    for mark in re.compile(r"\\.|([{}])").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if depth > MAX_DEPTH:
            raise TooCostly
        if depth == 0:
            return mark.end()
    return None
