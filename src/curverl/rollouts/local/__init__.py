"""The engine that samples the model in this process."""
