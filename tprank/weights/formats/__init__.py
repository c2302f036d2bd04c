"""The weight formats, in a file each: how a matrix is read, sized, packed for the kernels and dequantised."""
