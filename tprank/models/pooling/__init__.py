"""From an encoder's final states to embeddings and class scores, on rank 0."""
