"""Reads the config files and command lines of NeMo's Megatron GPT. Start with `table.py`."""
