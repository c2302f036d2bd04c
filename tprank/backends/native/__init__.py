"""The backend of the native kernels: NumPy arrays of float32, and weights packed in panels."""
