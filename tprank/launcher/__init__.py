"""Starting MPI jobs and keeping them running. No torch, no MPI."""
