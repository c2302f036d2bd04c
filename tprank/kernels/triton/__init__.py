"""The GPU's kernels, in Triton. A row's bits depend neither on its batch nor on how ranks split a layer.

- A sum's order depends on K or on the position alone. There is no split-K, no float atomic and no autotuning.
- `tl.sum` adds in an order that follows a tensor's layout, and so a kernel's binary. A kernel that sums floats with it
  is therefore specialised on nothing that the batch or the rank count changes.
- The compiler fuses no multiplication with an addition, since it might do so in one binary and not in another.

Every matrix has contiguous rows, and may be some columns of a wider one.
"""
