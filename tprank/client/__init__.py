"""The client library. It needs pyzmq, msgpack and pydantic, and neither torch nor MPI."""
