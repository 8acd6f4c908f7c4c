"""When an answer equals a gold, and when two answers are one candidate in a vote.

Shapes, words and plain numbers are settled here. Anything else goes to `algebra`, which only a worker has.
"""

import re
from collections.abc import Sequence
from typing import Protocol

from curverl.grading.math.answers import (
    Answer,
    Based,
    Choice,
    Clock,
    Collection,
    Expression,
    Named,
    Number,
    Quantity,
    Words,
    read_answer,
    scaled,
)
from curverl.grading.math.notation import squeeze

_UNORDERED = ("list", "set", "union")


class Algebra(Protocol):
    def equal(self, gold: Answer, answer: Answer) -> bool: ...

    def key(self, answer: Answer) -> str: ...


class NeedsAlgebra(Exception):
    pass


class NoAlgebra:
    def equal(self, gold: Answer, answer: Answer) -> bool:
        raise NeedsAlgebra

    def key(self, answer: Answer) -> str:
        raise NeedsAlgebra


def is_right(answer: str, golds: Sequence[str], algebra: Algebra) -> bool:
    read = read_answer(answer)
    return any(_Judge(algebra).equal(read_answer(gold), read) for gold in golds)


def _is_blank(answer: Answer) -> bool:
    return not answer.text.strip("{}\\ ")


def _is_relation(answer: Answer) -> bool:
    return isinstance(answer, Expression) and bool(re.search(r"[=<>]|\\[lgn]e(?![a-z])", answer.text))


class _Judge:
    def __init__(self, algebra: Algebra) -> None:
        self.algebra = algebra

    def equal(self, gold: Answer, answer: Answer) -> bool:
        if _is_blank(gold) or _is_blank(answer):
            return False
        if squeeze(gold.text) == squeeze(answer.text):
            return True
        match gold, answer:
            case Number(), Number():
                return gold.numeral.matches(answer.numeral)
            case (Named(), _) | (_, Named()):
                return self._named(gold, answer)
            case (Choice(), _) | (_, Choice()):
                return self._choice(gold, answer)
            case (Quantity(), _) | (_, Quantity()):
                return self._quantity(gold, answer)
            case Collection(), Collection():
                return self._collection(gold, answer)
            case Collection(kind="set", items=[only]), _:
                return self.equal(only, answer)
            case _, Collection(kind="set", items=[only]):
                return self.equal(gold, only)
            case (Collection(kind="list"), Number()) | (Number(), Collection(kind="list")) if (
                "," in gold.text and "," in answer.text
            ):
                # Beside a list, 100,200 is a list too.
                return self.equal(*(read_answer(side.text.replace(",", ", ")) for side in (gold, answer)))
            case (Collection(), _) | (_, Collection()):
                return (_is_relation(gold) or _is_relation(answer)) and self.algebra.equal(gold, answer)
            case Clock(), Clock():
                return gold.time == answer.time and len({gold.half, answer.half} - {""}) < 2
            case Based(), Based():
                return (gold.digits, gold.base) == (answer.digits, answer.base)
            case Based(), _:
                return squeeze(answer.text).upper() == gold.digits
            case _, Based():
                return False
            case (Words(), _) | (_, Words()):
                return _spelling(gold) == _spelling(answer)
        return _is_relation(gold) == _is_relation(answer) and self.algebra.equal(gold, answer)

    def _named(self, gold: Answer, answer: Answer) -> bool:
        if isinstance(gold, Named) and isinstance(answer, Named):
            if gold.name == answer.name or "(" in gold.name + answer.name:  # f(x) = ... is also y = ...
                return self.equal(gold.value, answer.value)
            return self.algebra.equal(gold, answer)
        named, other = (gold, answer) if isinstance(gold, Named) else (answer, gold)
        assert isinstance(named, Named)
        if _is_relation(other) and not isinstance(named.value, Collection):
            return self.algebra.equal(gold, answer)
        return self.equal(named.value, other) if named is gold else self.equal(other, named.value)

    def _choice(self, gold: Answer, answer: Answer) -> bool:
        letters = [side.letter if isinstance(side, Choice) else side.text for side in (gold, answer)]
        if all(re.fullmatch("[A-Ja-j]", letter) for letter in letters):
            return letters[0].upper() == letters[1].upper()
        gold_content, content = (side.content if isinstance(side, Choice) else side for side in (gold, answer))
        return gold_content is not None and content is not None and self.equal(gold_content, content)

    def _quantity(self, gold: Answer, answer: Answer) -> bool:
        gold_unit, unit = (side.unit if isinstance(side, Quantity) else "" for side in (gold, answer))
        gold, answer = (side.value if isinstance(side, Quantity) else side for side in (gold, answer))
        if gold_unit and unit:
            return gold_unit == unit and self.equal(gold, answer)
        # 50% answers both "what percentage" (50) and "what share" (0.5).
        return (
            self.equal(gold, answer)
            or (gold_unit == "%" and self.equal(scaled(gold, "0.01"), answer))
            or (unit == "%" and self.equal(gold, scaled(answer, "0.01")))
        )

    def _collection(self, gold: Collection, answer: Collection) -> bool:
        kinds, same_size = {gold.kind, answer.kind}, len(gold.items) == len(answer.items)
        if any(map(_is_relation, gold.items + answer.items)) and (kinds != {"list"} or not same_size):
            return self._ranges(gold, answer)
        if kinds == {"union"} or kinds <= {"list", "set"}:
            names = [{item.name for item in side.items if isinstance(item, Named)} for side in (gold, answer)]
            # x = 1, y = 2 against bare values: only their order can say which is which.
            if not (max(map(len, names)) > 1 and not all(names) and kinds == {"list"}):
                return (
                    (same_size or kinds == {"set"})
                    and all(any(self.equal(g, a) for a in answer.items) for g in gold.items)
                    and all(any(self.equal(g, a) for g in gold.items) for a in answer.items)
                ) or (kinds == {"union"} and self.algebra.equal(gold, answer))
        elif len(kinds) > 1 and kinds != {"list", "()"}:
            return "union" in kinds and self.algebra.equal(gold, answer)
        return same_size and all(map(self.equal, gold.items, answer.items))

    def _ranges(self, gold: Collection, answer: Collection) -> bool:
        """`x < 1 or x > 2` against a union of intervals."""
        return (
            {gold.kind, answer.kind} == {"list", "union"}
            and len(gold.items) == len(answer.items)
            and all(any(self.equal(g, a) for a in answer.items) for g in gold.items)
        )


def _spelling(answer: Answer) -> str:
    return re.sub("[ .]", "", answer.words if isinstance(answer, Words) else answer.text.casefold())


def candidate_key(answer: str, algebra: Algebra) -> str:
    """Equal for answers of exactly equal value, and "" for a blank one. No gold is involved."""

    def key(node: Answer) -> str:
        match node:
            case Number():
                return str(node.numeral.value)
            case Named() | Quantity():
                return key(node.value)
            case Choice():
                return key(Expression(node.letter))
            case Words():
                return f"words {_spelling(node)}"
            case Clock():
                return f"clock {node.time}"
            case Based():
                return f"{node.digits} in base {node.base}"
            case Collection(kind="set", items=[only]):
                return key(only)
            case Collection():
                keys = [key(item) for item in node.items]
                return f"{node.kind.replace('list', 'set')}{sorted(keys) if node.kind in _UNORDERED else keys}"
        return "" if _is_blank(node) else algebra.key(node)

    return key(read_answer(answer))
