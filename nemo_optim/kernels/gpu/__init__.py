"""The GPU backend, which Triton compiles for CUDA and ROCm."""
