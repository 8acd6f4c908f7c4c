"""How the first release read a data set, to know its runs' data again."""

from curverl.errors import UserError
from curverl.problems.config import ColumnSettings
from curverl.problems.dataset import load


def fingerprint(source: str, settings: ColumnSettings, usual_split: str) -> str | None:
    """What that release stored for `source`, or None if it refused it."""
    try:
        return load(source, settings, usual_split=usual_split).fingerprint()
    except UserError:
        return None
