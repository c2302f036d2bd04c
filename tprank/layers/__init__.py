"""Sharded layers. Each is built from a spec that names whole tensors, and reads only its own slice of them."""
