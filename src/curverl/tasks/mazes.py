"""The built-in mazes."""

import random
import zlib
from collections.abc import Iterator
from itertools import islice

from curverl.grading.maze import MOVES, read_maze
from curverl.jsonl import Row

# The disjoint parts: the tenths of all mazes that each draws from, and its size.
PARTS = {"maze": (range(6), 4000), "maze-dev": (range(6, 8), 512), "maze-test": (range(8, 10), 1024)}
_SIDE, _WALLS, _LEAST_MOVES = 5, 0.3, 4


def mazes(name: str) -> Iterator[Row]:
    return islice(endless_mazes(name, 0), PARTS[name][1])


def endless_mazes(name: str, seed: int) -> Iterator[Row]:
    """Distinct mazes of this part, each with a shortest walk as its answer."""
    draw, seen = random.Random(seed).random, set()  # `random` alone is the same in every Python.
    while True:
        cells = ["#" if draw() < _WALLS else "." for _ in range(_SIDE**2)]
        start, goal = (int(draw() * len(cells)) for _ in range(2))
        cells[start], cells[goal] = "S", "G"
        text = "\n".join("".join(cells[row : row + _SIDE]) for row in range(0, len(cells), _SIDE))
        is_new = start != goal and zlib.crc32(text.encode()) % 10 in PARTS[name][0] and text not in seen
        if is_new and len(walk := shortest_walk(text)) >= _LEAST_MOVES:
            seen.add(text)
            yield {"problem": text, "answer": walk}


def shortest_walk(maze: str) -> str:
    """Empty if there is none."""
    open_cells, start, goal = read_maze(maze)
    walks, reached = {start: ""}, [start]
    for row, column in reached:
        for move, (down, right) in MOVES.items():
            if (cell := (row + down, column + right)) in open_cells and cell not in walks:
                walks[cell] = walks[row, column] + move
                reached.append(cell)
    return walks.get(goal, "")
