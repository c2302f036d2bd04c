"""One task a kind of request: it owns sequences, and turns the model's outputs into results."""
