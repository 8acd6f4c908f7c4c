"""From a file, a hub name or a built-in task to prompts."""
