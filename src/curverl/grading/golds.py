"""Reading a gold."""

import ast
import re
from contextlib import suppress
from typing import Any

from curverl.grading.boxes import last_box

_QUOTED_LIST = re.compile(r"""\[(?:\s*(?:'(?:[^'\\]|\\\\)*'|"(?:[^"\\]|\\\\)*")\s*(?:,|(?=\])))+\]""")


def alternatives(gold: Any) -> tuple[str, ...]:
    """The texts that a gold accepts. A worked solution stands for its box or what follows ####; a blank for none."""
    gold = gold.tolist() if hasattr(gold, "tolist") else gold
    if isinstance(gold, list | tuple | set):
        return tuple(text for item in gold for text in alternatives(item))
    if gold is None or gold != gold:
        return ()
    text = str(gold)
    if _QUOTED_LIST.fullmatch(text):  # as a list comes out of a spreadsheet
        with suppress(SyntaxError, ValueError):
            return alternatives(ast.literal_eval(text))
    text = (last_box(text) or "") if "\\boxed{" in text else text.rpartition("####")[2].strip()
    return (text,) if text else ()
