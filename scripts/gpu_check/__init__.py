"""Check a GPU with one command: `python -m scripts.gpu_check`. `stages.py` says how to add a stage."""
