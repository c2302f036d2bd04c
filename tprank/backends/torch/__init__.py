"""The backend of `--kernels torch` and of GPUs."""
