"""Who owns what, and how ranks talk. The only package that imports mpi4py."""
