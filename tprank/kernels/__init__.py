"""The hot operations: native kernels for each instruction set, and their torch references."""
