"""The OpenAI HTTP API and metrics, in a process of their own: a plain user of the client."""
