"""The optimizers and their state formats."""
