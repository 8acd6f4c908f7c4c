"""Whether what stands around a gold's value and around an answer's can mean the same."""

from curverl.grading.math.answers import Answer, Expression, Label, Unit, Value, Words
from curverl.grading.math.numerals import Numeral
from curverl.grading.math.prose import variables
from curverl.grading.math.vocabulary import DIRECTIONS


def units_agree(gold: Unit, answer: Unit) -> bool:
    """Either side may leave the unit out. Nothing is converted."""
    if not (answer.is_understood or answer.things <= gold.things):
        return False
    if Unit() in (gold, answer):
        return True
    things_agree = not gold.things or answer.things <= gold.things
    is_temperature = answer.measure == (("deg", 1),) and gold.measure in ((("C", 1),), (("F", 1),))
    return things_agree and (gold.measure == answer.measure or is_temperature)


def qualifiers_agree(gold: Answer, answer: Answer) -> bool:
    """A gold's direction is part of what was asked. Where it has none, the problem gave it."""
    ours, theirs = gold.qualifier, answer.qualifier
    if ours.caveats != theirs.caveats or (ours.remark and not theirs.remark <= ours.remark):
        return False
    if not _directions(answer):
        return ours.directions in ((), ("left",))  # as in "5 pieces left"
    return _directions(gold) in ((), _directions(answer))


def _directions(answer: Answer) -> tuple[str, ...]:
    """After the value, or before it: "the loss is 20"."""
    label = answer.label.name.split() if answer.label and answer.label.kind == "prose" else []
    return answer.qualifier.directions or tuple(word for word in label if word in DIRECTIONS)


def labels_agree(gold: Answer, answer: Answer) -> bool:
    """Whether the two values are of one thing, so that comparing them settles the matter."""
    ours, theirs = gold.label, answer.label
    if ours is None:
        return True
    if theirs is None:
        return not _is_a_statement(ours, gold.value)
    kinds = {ours.kind, theirs.kind}
    if kinds == {"function"}:
        return ours.name.lower() == theirs.name.lower() and len(ours.arguments) == len(theirs.arguments)
    if kinds == {"function", "name"}:  # f(x) = ... is also y = ..., or f = ...
        return "y" in (ours.name, theirs.name) or ours.name == theirs.name
    if kinds == {"prose"}:
        one, other = set(ours.name.split()), set(theirs.name.split())
        return one <= other or other <= one
    if "prose" in kinds:
        return "formula" not in kinds and not isinstance(answer.value, Expression | Words)
    return ours == theirs


def _is_a_statement(label: Label, value: Value) -> bool:
    """Whether a gold's label is part of it: x + y = 5 is a line, and "Ann is taller" is about Ann."""
    if label.kind == "prose":
        return isinstance(value, Words)
    is_curve = label.kind != "function" and variables(label.name) in ({"x", "y"}, {"x", "y", "z"})
    return is_curve or (label.kind == "formula" and not (isinstance(value, Numeral) and value.value))
