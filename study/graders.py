"""A reward for the answer's format alone."""

import re


def well_formed(completion, gold):
    return bool(re.search(r"\{-?\d+\}$", completion))
