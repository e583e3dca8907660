"""Saves a run in the background, resumes it at any parallel layout, and inspects and exports checkpoints."""
