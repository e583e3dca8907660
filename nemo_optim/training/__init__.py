"""The GPT trainer behind `train.py` and `nemo-optim-train`. Its interface is the command line."""
