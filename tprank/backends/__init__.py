"""Where a rank computes: one interface, over the C kernels on the host or over torch on a device."""
