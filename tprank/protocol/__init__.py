"""What clients and servers agree on: messages, limits, errors, sockets and the endpoint file."""
