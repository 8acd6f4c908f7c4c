"""A stock transformers model: loading it, running it our way, checking that, and saving it."""
