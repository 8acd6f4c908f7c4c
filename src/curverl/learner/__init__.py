"""From graded groups and their advantages to new weights."""
