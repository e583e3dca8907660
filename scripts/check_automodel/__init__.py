"""Trains, saves and resumes NeMo AutoModel's fine-tuning recipe with our Adam. Run `make automodel`."""
