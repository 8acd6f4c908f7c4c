"""All model computation: loading, sampling and the gradient."""
