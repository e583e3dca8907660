"""The two passes of a step, measure and update, on each back end."""
