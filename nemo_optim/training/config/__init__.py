"""The settings of a run: their schema, their checks and their resolution. Nothing here imports torch."""
