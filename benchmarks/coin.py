"""Graders that cost nothing. The gold says whether the problem's group should have a gradient."""

import zlib


def flip(completion, gold):
    return zlib.crc32(completion.encode()) >> 7 & 1 if gold == "flip" else 0
