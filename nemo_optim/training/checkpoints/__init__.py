"""Saving a run in the background, and resuming it at any layout."""
