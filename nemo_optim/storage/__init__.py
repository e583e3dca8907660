"""Tensors and files on disk, for the trainer and the integrations alike."""
