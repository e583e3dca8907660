"""Megatron-LM's own loop, which comes with megatron-core 0.21. Only `make megatron` collects these tests."""

import os

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron's fused functions would each be compiled for the CPU.
