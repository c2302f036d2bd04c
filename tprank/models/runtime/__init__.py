"""What runs a spec: the transformer, and the kinds of model that are built round it."""
