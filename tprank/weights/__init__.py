"""Checkpoints: fetching them, reading slices of them, and packing those for the kernels."""
