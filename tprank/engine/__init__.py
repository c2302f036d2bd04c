"""Rank 0's decisions: what runs in each step, where its KV lives, and which token comes next. No MPI, no ZeroMQ."""
