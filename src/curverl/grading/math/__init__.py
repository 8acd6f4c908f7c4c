"""Whether a mathematical answer equals its gold."""
