"""OpenAI's formats, for the gateway and for batch jobs. Nothing here needs the `http` extra."""
