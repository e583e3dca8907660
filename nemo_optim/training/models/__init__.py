"""Builds the GPT, describes how it is sharded, and converts its weights from and to Hugging Face's."""
