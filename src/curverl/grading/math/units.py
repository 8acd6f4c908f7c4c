"""Telling a trailing unit from a variable, a scale word or a qualification."""

import re

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
_SCALES |= {"billion": 10**9, "trillion": 10**12}
# Words that change or hedge a value.
_NOT_UNITS = re.compile(
    r"\b(?:or|and|not|no|to|if|than|least|most|plus|minus|over|factorial|maybe|mod|pi|halves|half|thirds?|"
    r"fourths?|fifths?|tenths?|hundredths?|thousandths?|millionths?)\b|^(?:squared|cubed)$",
    re.IGNORECASE,
)
_SPELLINGS = {
    "m": "meter metre", "cm": "centimeter centimetre", "mm": "millimeter millimetre", "km": "kilometer kilometre",
    "in": "inch inche", "ft": "foot feet", "yd": "yard", "mi": "mile", "g": "gram", "kg": "kilogram",
    "mg": "milligram", "lb": "pound lbs", "oz": "ounce", "l": "liter litre", "ml": "milliliter millilitre",
    "s": "second sec", "min": "minute", "h": "hour hr hrs", "day": "", "week": "", "month": "", "year": "yr",
    "deg": "degree", "rad": "radian", "dollar": "usd", "cent": "", "%": "percent", "am": "", "pm": "",
}  # fmt: skip
_KNOWN = {spelling: unit for unit, spellings in _SPELLINGS.items() for spelling in [unit, *spellings.split()]}
_SHORT_UNITS = "|".join([*(unit for unit in _KNOWN if 1 < len(unit) <= 3), "mph|kph|sq|Hz|eV|mol|mL|nm|kJ|kW|Pa"])

_POWER = r"(?:\^\{-?\d\})?"
_WRAPPED = rf"\\text\{{(?:[^\d{{}}\\]|\^\{{-?\d\}})+\}}{_POWER}"
_BARE = rf"(?<![a-zA-Z\\])(?:(?<= )[a-zA-Z]{{4,20}}|{_SHORT_UNITS}|k?m/[sh])(?![a-zA-Z]){_POWER}"
_LAST_WORD = re.compile(rf"(?:{_WRAPPED}|{_BARE}|\^\\circ(?: ?[CF])?|\\%)(?: ?(?:/|\\cdot|per))? ?$")
_TAIL = 80


def split_unit(text: str) -> tuple[str, int, str] | None:
    """(value, scale, unit) where `text` is a value and then words. The unit is "" if we do not know it."""
    value = text
    while (found := _LAST_WORD.search(value, max(0, len(value) - _TAIL))) and found.start():
        value = value[: found.start()].rstrip()
    tail = text[len(value) :]
    if not tail or value.endswith(("_", "^", "+", "-", "=", "/", "\\cdot", "\\times")):
        return None
    if re.search(_BARE, re.sub(_WRAPPED, "", tail)) and re.search("[a-zA-Z]", re.sub(r"\\[a-z]+", "", value)):
        return None  # In `x + 2cm` the letters are variables.
    tail = tail.replace("^\\circ", " deg ").replace("\\%", " % ").replace("\\text", " ").replace(".", "")
    words = re.findall(r"[^\W\d_]+|%|\d", tail.lower())
    if _NOT_UNITS.search(" ".join(words)):
        return None
    scale = 1
    while words and words[0].removesuffix("s") in _SCALES:
        scale *= _SCALES[words.pop(0).removesuffix("s")]
    known = [_KNOWN.get(word) or _KNOWN.get(word.removesuffix("s")) for word in words]
    return value, scale, next((unit for unit in known if unit), "")
