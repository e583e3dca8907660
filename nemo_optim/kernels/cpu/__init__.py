"""The CPU backend, which Numba compiles."""
