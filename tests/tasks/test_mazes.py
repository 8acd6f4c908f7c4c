import json

import pytest

from curverl.grading.grader import Submission
from curverl.grading.maze import MOVES_ALONE, MazeGrader
from curverl.tasks.mazes import PARTS, mazes

MAZE = "Find the way.\nS.#\n#..\nG.#"


def reward(walk, maze=MAZE):
    return MazeGrader(MOVES_ALONE).submit(Submission(walk, None, maze)).result().reward


@pytest.mark.parametrize("walk", ["RDDL", " R, D, D, L\n", "RDRLDL", "RDDLRL", "<think>DD?</think>RDDL"])
def test_any_walk_to_the_goal_is_right(walk):
    assert reward(walk) == 1


@pytest.mark.parametrize("walk", ["", "DD", "RDD", "RDDLR", "UDRDDL", "LDDR", "RDDL!", "rddl"])
def test_walls_edges_and_other_ends_are_wrong(walk):
    assert reward(walk) == 0


def test_a_problem_that_is_no_maze_is_refused():
    with pytest.raises(ValueError, match="one S and one G"):
        reward("R", "SG\nSG")


def test_the_parts_are_disjoint_and_solved_by_their_answers():
    rows = [row for name in PARTS for row in mazes(name)]
    assert len({row["problem"] for row in rows}) == 4000 + 512 + 1024
    assert all(reward(row["answer"], row["problem"]) and len(row["answer"]) >= 4 for row in rows)


def test_mazes_bring_their_grader(cli):
    assert "Reply with the moves alone" in cli("data", "maze-dev").out
    assert len([json.loads(line) for line in cli("data", "maze", "--limit", 3, "--json").out.splitlines()]) == 3
    assert "give --grader maze" in cli("data", "maze", "--grader", "math").err
