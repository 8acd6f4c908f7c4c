"""All model computation."""
