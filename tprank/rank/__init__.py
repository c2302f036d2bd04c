"""One MPI rank: the only place where the service, the worker and MPI meet."""
