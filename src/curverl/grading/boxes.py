"""Finding the answer in a completion."""

import re

_MARKS = re.compile(r"(\\(?:boxed|fbox)\s{0,8}\{)|\\boxed +([^\s${}]+)(?=\s*\$|\s*\Z)|\\[\\{}]|([{}])")


def last_box(text: str) -> str | None:
    """What the last complete box holds, in one pass. Of nested boxes, the inner one counts."""
    starts: list[int | None] = []
    last: tuple[int, int] | None = None
    first = min((at for at in (text.find("\\boxed"), text.find("\\fbox")) if at >= 0), default=len(text))
    for mark in _MARKS.finditer(text, first):
        if mark[1] or mark[3] == "{":
            starts.append(mark.end() if mark[1] else None)
        elif mark[2]:
            last = mark.span(2)
        elif mark[3] and starts and (start := starts.pop()) is not None and (last is None or start > last[0]):
            last = start, mark.start()
    return None if last is None else text[last[0] : last[1]].strip()
