"""Commands that are made of other commands."""
