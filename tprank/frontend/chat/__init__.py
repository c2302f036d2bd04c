"""Conversations: into a prompt through the model's template, and out of its answer as reasoning, content and calls."""
