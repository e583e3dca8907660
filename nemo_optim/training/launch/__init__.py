"""Starts, connects and stops the ranks of a job. Nothing here knows the config or the model."""
