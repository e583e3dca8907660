"""Models in from Transformers, and out to it."""
