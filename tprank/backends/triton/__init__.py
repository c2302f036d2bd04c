"""The deterministic backend of GPUs: the Triton kernels behind the backend's interface."""
