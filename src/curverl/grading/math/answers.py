"""The shape of an answer: a number, words, a collection, or an expression left to Math-Verify."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from curverl.grading.math.notation import normalise, squeeze
from curverl.grading.math.numerals import Numeral, read_numeral
from curverl.grading.math.units import split_unit

MAX_ANSWER_CHARACTERS = 4000
MAX_DEPTH = 50


class TooCostly(Exception):
    """The answer is past a limit of size, depth, time or memory."""


@dataclass(frozen=True)
class Answer:
    text: str


@dataclass(frozen=True)
class Expression(Answer):
    pass


@dataclass(frozen=True)
class Number(Answer):
    numeral: Numeral


@dataclass(frozen=True)
class Words(Answer):
    words: str


@dataclass(frozen=True)
class Clock(Answer):
    time: str
    half: str  # "a", "p" or ""


@dataclass(frozen=True)
class Based(Answer):
    digits: str
    base: int


@dataclass(frozen=True)
class Choice(Answer):
    letter: str
    content: Answer | None


@dataclass(frozen=True)
class Quantity(Answer):
    value: Answer
    unit: str


@dataclass(frozen=True)
class Named(Answer):
    name: str
    value: Answer


@dataclass(frozen=True)
class Collection(Answer):
    kind: str  # "list", "set", "union", "matrix", "row", or the brackets of a tuple or an interval
    items: tuple[Answer, ...]


_BRACKET = r"(?P<open>\\begin\{\w+\}|\\\{|[(\[{])|(?P<close>\\end\{\w+\}|\\\}|[)\]}])"
_CONJUNCTION = r"\\text\{,? ?(?:and|or) ?\}|(?<= )(?:and|or)(?= )"
_COMMA = rf"[,;] ?(?:{_CONJUNCTION})?|{_CONJUNCTION}"
# Where items are parted by a comma and a space, 1,000 is one item.
_SPACED_COMMA = rf"(?!(?<=\d),\d{{3}}(?!\d))(?:{_COMMA})"
_MATRIX = re.compile(r"[(\[]? ?\\begin\{([pb]?matrix|array)\}(?:\{[clr| ]+\})?(.*)\\end\{\1\} ?[)\]]?")
_CHOICE = re.compile(r"(?:(?i:option|choice) \(?([A-J])\)?|\(([A-Ja-e])\)|([A-J])(?:\)|[.:](?= )))[.:]?(?: (.+))?")
_CLOCK = re.compile(r"0?(\d{1,2}:[0-5]\d(?::[0-5]\d)?)(?:([ap])\.?m\.?)?", re.IGNORECASE)
_BASED = re.compile(r"\(?([0-9A-F]+(?:\.[0-9A-F]+)?)\)?(?:_\{\(?(\d{1,2})\)?\}|\(?base(\d{1,2})\)?)", re.IGNORECASE)
_SYMBOL = r"(?:[a-zA-Z]|\\(?!pi|infty)[a-zA-Z]+)(?:_\{[^{}]*\}|\^\{-1\}|')?"
_NAME = re.compile(
    rf"(?:m?\\angle)?[A-Z]{{1,3}}|{_SYMBOL}(?:\([\w,]*\))?|\({_SYMBOL}(?:,{_SYMBOL})+\)|\\text\{{[^{{}}]*\}}"
)
_WORDS = re.compile(r"[^\W\d_]+(?:[ '.-]{1,2}[^\W\d_]+)*")


@lru_cache(4096)  # A gold is read for every answer to it.
def read_answer(text: str) -> Answer:
    if len(text) > MAX_ANSWER_CHARACTERS:
        raise TooCostly
    return _read(text if text.isascii() and text.isdigit() else normalise(text), 0)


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


def _enclosed(text: str) -> tuple[str, str, str] | None:
    """(opening, inside, closing) where one pair of brackets holds all of the text."""
    marks, depth = list(re.finditer(_BRACKET, text)), 0
    for mark in marks:
        depth += 1 if mark["open"] else -1
        if depth > MAX_DEPTH:
            raise TooCostly
        if depth <= 0:
            whole = depth == 0 and marks[0].start() == 0 and mark.end() == len(text)
            return (marks[0][0], text[marks[0].end() : mark.start()].strip(), mark[0]) if whole else None
    return None


def _unwrapped(text: str) -> str:
    return " ".join(re.sub(r"\\text\{([^{}]*)\}", r" \1 ", text).split()).rstrip(".")


def _read(text: str, depth: int) -> Answer:
    if depth > MAX_DEPTH:
        raise TooCostly
    text = text.strip().removeprefix("\\approx").removeprefix("=").strip()
    if (numeral := read_numeral(squeeze(text))) is not None:
        return Number(text, numeral)
    for reader in _literal, _collection, _equation, _quantity:
        if answer := reader(text, depth + 1):
            return answer
    return Expression(text)


def _literal(text: str, depth: int) -> Answer | None:
    plain = _unwrapped(text)
    if found := _CHOICE.fullmatch(plain):
        content = found[4]
        if content is None or not re.search(r"\([A-J]\)|^(?:or|and)\b|^[-+*/^,] ", content):
            return Choice(text, (found[1] or found[2] or found[3]).upper(), _read(content, depth) if content else None)
    if found := _CLOCK.fullmatch(squeeze(plain)):
        return Clock(text, found[1], (found[2] or "").lower())
    if (found := _BASED.fullmatch(squeeze(plain))) and not (found[1].isalpha() and len(found[1]) == 1):
        base, digits = int(found[2] or found[3]), found[1].upper().lstrip("0") or "0"
        if all(int(digit, 16) < base for digit in digits.replace(".", "")):
            return _read(digits, depth) if base == 10 else Based(text, digits, base)
    if _WORDS.fullmatch(plain) and not re.search(" (?:and|or) ", plain) and _reads_as_words(text, plain):
        return Words(text, plain.casefold())
    if text.startswith("\\text{") and (inner := _enclosed(text.removeprefix("\\text"))):
        return _read(inner[1], depth)
    return None


def _reads_as_words(text: str, plain: str) -> bool:
    """`east` is a word, and its anagram is wrong; `abc`, `mgh` and `a - b` are algebra."""
    if len(plain) == 1:
        return not plain.isascii()
    if text != plain or not plain.isascii():
        return True
    longest = max(re.findall("[a-zA-Z]+", plain), key=len)
    alphabetical = len(longest) <= 4 and list(longest) == sorted(longest.lower())
    return plain.lower() == "no" or (
        len(longest) > 2 and not alphabetical and bool(re.search("[aeiou]", longest.lower()))
    )


def _collection(text: str, depth: int) -> Answer | None:
    def items(inside: str) -> list[str]:
        return split(inside, _SPACED_COMMA if ", " in inside else _COMMA)

    def collect(kind: str, parts: list[str]) -> Collection:
        if kind in ("list", "set"):
            parts = [variant for part in parts for variant in _both_signs(part)]
        return Collection(text, kind, tuple(_read(part, depth) for part in parts))

    enclosed = _enclosed(text)
    if len(parts := items(text)) > 1 or (len(_both_signs(text)) > 1 and not text.startswith("\\{")):
        return collect("list", parts) if all(parts) else None
    if len(parts := split(text, r"\\cup(?![a-z])")) > 1 and "\\in " not in text:
        return collect("union", parts)
    if (found := _MATRIX.fullmatch(text)) and "\\begin" not in found[2]:
        rows = [split(row, "&") for row in split(found[2], r"\\newline") if row]
        return Collection(text, "matrix", tuple(replace(collect("row", row), text="&".join(row)) for row in rows))
    if enclosed is None:
        return None
    opening, inside, closing = enclosed
    if (opening, closing) == ("\\{", "\\}"):
        return None if re.search(r"[|:]|\\mid", inside) else collect("set", items(inside))
    if (opening, closing) == ("{", "}"):
        return _read(inside, depth)
    if opening in "([" and closing in ")]" and len(parts := items(inside)) > 1:
        return collect(opening + closing, parts)
    return _read(inside, depth) if opening + closing in ("()", "[]") else None


def _both_signs(text: str) -> list[str]:
    sign = re.compile(r"\\pm(?![a-z])")
    return [sign.sub("+", text), sign.sub("-", text)] if len(sign.findall(text)) == 1 else [text]


def _equation(text: str, depth: int) -> Answer | None:
    if len(sides := split(text, r"\\approx")) == 2 and not _NAME.fullmatch(squeeze(sides[0])):
        return _read(sides[0], depth)
    sides = split(text, r"=|\\approx|\\in(?![a-z])")
    if len(sides) == 1 or not all(sides):
        return None
    if _NAME.fullmatch(name := squeeze(sides[0])):
        return Named(text, name, _read(sides[-1], depth))
    if not re.search("[a-zA-Z]", re.sub(r"\\[a-z]+", "", text.rpartition("=")[0])):
        return _read(sides[-1], depth)  # Worked arithmetic: 2 + 3 = 5.
    return None


def _quantity(text: str, depth: int) -> Answer | None:
    if (parts := split_unit(text)) is None:
        return None
    written, scale, unit = parts
    value = _read(written, depth)
    if scale != 1:
        value = scaled(value, str(scale))
    return Quantity(text, value, unit)


def scaled(value: Answer, factor: str) -> Answer:
    text, by = rf"({value.text}) \cdot {factor}", read_numeral(factor)
    if isinstance(value, Number) and by:
        old = value.numeral
        return Number(text, Numeral(old.value * by.value, old.digits, old.last_place * by.value))
    return Expression(text)
