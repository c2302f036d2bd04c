"""Rank 0's side towards clients: the socket, prompts to tokens, and tokens to text."""
