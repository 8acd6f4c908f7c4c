"""From a completion and a gold to a reward."""
