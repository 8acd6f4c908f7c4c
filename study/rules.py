"""Pointwise weights steeper than MaxRL's 1 / p."""


def power_1_5(p):
    return p**-1.5


def power_2(p):
    return p**-2


def power_3(p):
    return p**-3
