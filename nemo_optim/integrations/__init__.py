"""Thin layers that fit the optimizers into other trainers. Each needs the extra of its name."""
