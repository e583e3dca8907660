"""The two passes of a step, on each backend: `measure` sums the squared gradients, and `update` steps."""
